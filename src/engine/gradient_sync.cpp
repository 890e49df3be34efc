#include "engine/gradient_sync.h"

#include "base/hash.h"
#include "base/plain_tensors.h"
#include "engine/backward_pass.h"

namespace zeroshard {
namespace {

/// An input that was made in a scope, before any engine, looks just like a parameter.
void refuse_mistaken_inputs(const Graph& graph) {
  for (const Graph::Leaf& leaf : graph.leaves()) {
    const ShardedParameter* parameter = ShardedParameter::of(leaf.tensor);
    if (parameter == nullptr || parameter->has_name() || !parameter->agreement().took_other_values)
      continue;
    fail("a tensor of shape ", leaf.tensor.sizes(),
         " requires grad and was made in a ZeroInit, so it was taken for a parameter and given "
         "rank 0's values. If it is an input, make it under ZeroInit's Pause. If it belongs to a "
         "model with no engine, freeze that model or give it to shard().");
  }
}

/// Throws if the model reads a weight in a way that keeps its adapter from ever getting a gradient.
void refuse_bypassed_adapter(const ModelParameter& parameter, const Graph& graph) {
  const Adapter* adapter = parameter.adapter();
  if (adapter == nullptr) return;
  const bool in_product = std::exchange(adapter->bypassed_in_product, false);
  const bool in_this_pass = graph.has_node_in(0, adapter->bypassed_at) &&
                            graph.has_node_in(adapter->bypassed_at, UINT64_MAX);
  if (adapter->has_been_recorded || !adapter->b.requires_grad() || !(in_product || in_this_pass))
    return;
  fail("the adapter of ", parameter.names.front(),
       " would never train, because the model reads that weight through `data`, `detach` or an "
       "autograd Function. Compute with the weight itself, or leave it out of add_lora's targets.");
}

/// A copy of a tensor that the program has assigned to `grad()`, which may be sharded itself.
at::Tensor scaled_copy(const at::Tensor& gradient, double scale) {
  const c10::NoGradGuard no_grad;
  const at::Tensor dense = gradient.is_sparse() ? gradient.to_dense() : gradient;
  return dense.to(scale != 1 ? at::promote_types(dense.scalar_type(), at::kFloat)
                             : dense.scalar_type()) *
         scale;
}

}  // namespace

GradientSync::GradientSync(OwnedModel& model, Driver driver, std::function<bool()> save_failed)
    : model_(model),
      driver_(driver),
      loss_scale_(model.plan().loss_scale),
      reducer_(model.parameters(), model.plan(), model.groups().data, model.stopwatch(),
               model.optimizer_swap()),
      values_(
          model.parameters(), reducer_, model.groups(), loss_scale_, [this] { flush(); },
          std::move(save_failed)) {}

GradientSync::~GradientSync() {
  if (tasks_) tasks_->finish_serving();
  BackwardPass::stop_driving(*this);
  for (ParameterState& state : model_.parameters()) {
    state.hook.reset();
    state.dropping_hook.reset();
  }
}

void GradientSync::start(std::weak_ptr<void> engine) {
  engine_ = std::move(engine);
  // Gradients from before the engine would be taken for assigned ones.
  for (const ParameterState& state : model_.parameters()) {
    for (const at::Tensor& leaf : state.leaves) leaf.mutable_grad().reset();
  }
  reducer_.start();
  tasks_.emplace(model_, reducer_, [this] { before_reductions(); }, [this] { after_reductions(); });
  follow_requires_grad();
  guarded_regions_.emplace([this](const GuardedRegion& region) { return replays(region); });
  if (driver_ == Driver::kAutograd) BackwardPass::drive(*this);
}

void GradientSync::follow_requires_grad() {
  for (size_t i = 0; i < model_.parameters().size(); ++i) {
    ParameterState& state = model_.parameters()[i];
    if (state.is_trained() || !state.requires_grad()) continue;
    // In PyTorch's own loop, a parameter has a gradient whether or not the optimizer wants it.
    if (state.is_excluded && driver_ == Driver::kEngine) {
      if (!state.dropping_hook) state.dropping_hook.emplace(state, [](const at::Tensor&) {});
      continue;
    }
    refuse_training_if_fixed(state);
    state.dropping_hook.reset();
    state.hook.emplace(state, [this, i](at::Tensor gradient) { receive(i, std::move(gradient)); });
    GradientValues* values = driver_ == Driver::kAutograd ? &values_ : nullptr;
    GradientMarker& marker = markers_.try_emplace(i, state, reducer_, values).first->second;
    // Gradients may have been accumulated already, and a missing marker would then mean
    // `zero_grad`.
    if (driver_ == Driver::kEngine && has_gradients()) marker.show();
  }
}

GradientSync::Changes GradientSync::follow_grads() {
  Changes changes = find_changes();
  const Changes earlier = std::exchange(unreported_, {});
  changes.dropped.insert(changes.dropped.begin(), earlier.dropped.begin(), earlier.dropped.end());
  changes.are_all_dropped = changes.are_all_dropped || earlier.are_all_dropped;
  return changes;
}

GradientSync::Changes GradientSync::find_changes() {
  using Change = GradientMarker::Change;
  Changes changes{.are_all_dropped = has_gradients()};
  bool are_all_reset = has_gradients();
  for (auto& [index, marker] : markers_) {
    ParameterState& state = model_.parameters()[index];
    const Change change = marker.take_change();
    if (change == Change::kAssigned && driver_ == Driver::kEngine) {
      marker.show();
      fail("a tensor was assigned to the gradient of ", state.sharded->label(),
           ", which an engine holds in shards. Add a term to the loss, change the gradient with "
           "register_hook, or use zeroshard's Optimizer.");
    }
    changes.are_all_dropped = changes.are_all_dropped && change != Change::kNone;
    are_all_reset = are_all_reset && change == Change::kReset;
    if (change == Change::kNone || (change == Change::kReset && !marker.exists())) continue;
    if (has_gradients()) changes.dropped.push_back(index);
    values_.note_dropped(index);
    tasks_->note_dropped(index);
    if (change == Change::kAssigned) {
      const at::Tensor given = scaled_copy(marker.assigned(), loss_scale_.value);
      // An unused parameter shows zeros in place of None, and a copy of those is no gradient.
      const bool is_unused = !state.gradient.used && marker.was_read() && !given.any().item<bool>();
      marker.remove();
      reducer_.assign(state, given);
      state.gradient.used = !is_unused;
      values_.expect_changes();
      has_stepped_ = false;
    } else if (change == Change::kReset) {
      reducer_.drop(state);
    }
    change == Change::kReset&& driver_ == Driver::kAutograd ? marker.remove() : marker.show();
  }
  if (are_all_reset) {
    reducer_.clear();
    values_.forget_overflow();
  }
  return changes;
}

void GradientSync::reset_grads() {
  for (const auto& [index, marker] : markers_) {
    for (const at::Tensor& leaf : model_.parameters()[index].leaves) leaf.mutable_grad().reset();
  }
}

void GradientSync::clear() {
  for (auto& [index, marker] : markers_) {
    if (driver_ == Driver::kAutograd) marker.remove();
  }
  reducer_.clear();
  values_.expect_changes();
  values_.forget_overflow();
}

void GradientSync::after_step(double earlier_scale) {
  guarded_regions_->clear();
  passed_through_ = false;
  has_stepped_ = true;
  has_own_pass_ = false;
  failures_ = 0;
  values_.expect_changes();
  if (driver_ == Driver::kEngine) return clear();
  // The gradients stay until the program drops them, and must keep their values until then.
  for (ParameterState& state : model_.parameters()) {
    if (state.gradient.has_reduced) state.gradient.factor *= loss_scale_.value / earlier_scale;
  }
}

bool GradientSync::is_reached_by(const Graph& graph) const {
  const auto has_node = [&](const auto& region) {
    return region->parameters.front() && region->parameters.front()->owner() == &model_ &&
           graph.has_node_in(region->begin, region->end);
  };
  return std::ranges::any_of(graph.leaves(),
                             [&](const Graph::Leaf& leaf) { return owns(leaf.tensor); }) ||
         std::ranges::any_of(guarded_regions_->regions(), has_node);
}

void GradientSync::expect_gradients() {
  if (driver_ == Driver::kAutograd) {
    follow_requires_grad();
    follow_grads();
  }
  for (const ParameterState& state : model_.parameters()) {
    if (state.dropping_hook) state.dropping_hook->reinstall();
    if (state.hook) state.hook->reinstall();
  }
  for (auto& [index, marker] : markers_) marker.hide();
  expects_gradients_ = true;
}

bool GradientSync::sends() const {
  // With one rank, a reduction only hands the gradient to the store, so there is no reason to wait.
  return reduces_ || model_.plan().reduce_every_micro_batch || model_.groups().data.size() == 1;
}

uint64_t GradientSync::variant() const {
  return hash_bytes(
      text(model_.id(), " ", sends(), " ",
           std::ranges::count_if(model_.parameters(), &ParameterState::requires_grad)));
}

void GradientSync::before_reductions() {
  // What the program has done to `grad()` came before this pass. A pass of its own has seen to
  // that.
  if (!expects_gradients_) {
    follow_requires_grad();
    unreported_ = follow_grads();
  }
  values_.apply_factors();
  if (!pass_ || !pass_->accumulates) reducer_.begin_pass();
  has_received_ = true;
  has_stepped_ = false;
}

void GradientSync::after_reductions() {
  values_.expect_changes();
  if (expects_gradients_) return;
  has_received_ = false;
  for (auto& [index, marker] : markers_) {
    const ParameterState& state = model_.parameters()[index];
    if (driver_ == Driver::kEngine || state.gradient.has_reduced ||
        (state.requires_grad() && model_.groups().all.size() > 1))
      marker.show();
  }
}

void GradientSync::begin_pass(const Graph& graph, bool accumulates, double scale) {
  if (accumulates) {
    if (driver_ == Driver::kAutograd) model_.refuse_if_model_changed();
    refuse_mistaken_inputs(graph);
    values_.expect_changes();
    reducer_.begin_pass();
    passed_through_ = has_stepped_ = false;
    has_own_pass_ = true;
  }
  pass_ = std::make_unique<Pass>(accumulates, loss_scale_.value / scale);
  pass_->replay.emplace(guarded_regions_->regions(), graph);
  pass_->buffers.emplace(model_.view());
  model_.set_in_backward(true);
}

void GradientSync::finish_pass(const Graph& graph) {
  pass_->replay.reset();
  const bool reduces = pass_->accumulates && sends();
  if (reduces) tasks_->reduce_remaining();
  if (reduces || model_.plan().reshard_weights) tasks_->end_pass();
  for (const ParameterState& state : model_.parameters()) {
    if (pass_->accumulates) refuse_bypassed_adapter(state, graph);
  }
  pass_->buffers->restore();
}

void GradientSync::end_pass(bool has_failed) {
  const bool has_accumulated = pass_ && pass_->accumulates;
  if (std::exchange(pass_, nullptr)) {
    model_.set_in_backward(false);
    tasks_->note_left(has_failed && has_accumulated);
  }
  if (has_failed && has_accumulated) {
    // The other ranks' terms are dropped too, so the step checks that all ranks have failed alike.
    values_.note_dropped(markers_.size() + ++failures_);
    has_received_ = false;
  }
  // Only some parameters have this pass's gradient.
  if (has_failed && has_accumulated) clear();
  if (!std::exchange(expects_gradients_, false)) return;
  // Finding out that no rank has used a parameter would take a collective. Its gradient is zeros.
  const bool has_more = std::exchange(has_received_, false) || (has_accumulated && !has_failed);
  const bool others_may_have_used = model_.groups().all.size() > 1;
  for (auto& [index, marker] : markers_) {
    const ParameterState& state = model_.parameters()[index];
    const bool has_new = has_more && (driver_ == Driver::kEngine || state.gradient.used ||
                                      (others_may_have_used && state.requires_grad()));
    if (marker.exists() || has_new) marker.show();
  }
}

void GradientSync::receive(size_t parameter, at::Tensor gradient) {
  ParameterState& state = model_.parameters()[parameter];
  BackwardPass* pass = BackwardPass::current();
  if (pass != nullptr && pass->is_for_engine() && !pass->includes(*this)) {
    passed_through_ = true;
    return;
  }
  if (!pass_ && pass != nullptr && expects_gradients_) pass->join(*this);
  if (!pass_ && driver_ == Driver::kEngine) {
    fail(state.sharded->label(),
         " got a gradient outside its engine's backward pass. Call engine.backward(loss) in place "
         "of loss.backward(), freeze the model, or use zeroshard's Optimizer in place of the "
         "Engine.");
  }
  if (!pass_ || !pass_->accumulates) {
    fail(state.sharded->label(),
         " got a gradient in a backward pass that its Optimizer did not see begin. Call "
         "loss.backward() on the thread that made the Optimizer, and outside compiled code.");
  }
  if (!gradient.defined() || ignores_) return;
  const Extent extent = reducer_.take(state, std::move(gradient), pass_->factor);
  if (sends()) tasks_->reduce(parameter, extent);
}

bool GradientSync::replays(const GuardedRegion& region) const {
  return !markers_.empty() &&
         std::ranges::any_of(region.parameters, [](const ParameterPtr& parameter) {
           return parameter->residency() != ShardedParameter::Residency::kPersistent;
         });
}

}  // namespace zeroshard
