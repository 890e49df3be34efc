// An engine's backward pass, and what the program may do to the model and its gradients around one.

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>

#include "base/plain_tensors.h"
#include "dispatch/scope.h"
#include "engine/buffer_keeper.h"
#include "engine/guard_replay.h"
#include "engine/state.h"

namespace zeroshard {
namespace {

// The engine whose backward pass this thread is running, or null.
thread_local const Engine::State* running_engine = nullptr;

/// Autograd would run a GPU's nodes on one thread and the CPU's on another. The order of the nodes,
/// and with it the order of the collectives, would then depend on the speed of the two threads.
void backward_on_this_thread(const at::Tensor& loss, bool retain_graph) {
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&state, before = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(before);
  });
  state.set_multithreading_enabled(false);
  try {
    loss.backward({}, retain_graph);
  } catch (const c10::Error& error) {
    if (error.msg().find("through the graph a second time") == std::string::npos) throw;
    fail(
        "this loss shares a part of its graph with an earlier backward pass, which has freed that "
        "part. Call engine.backward(loss, {.retain_graph = true}) for all passes but the last, or "
        "detach the shared tensor. The gradients since the last update have been dropped.");
  }
}

/// An input that was made in a scope, before any engine, looks just like a parameter.
void refuse_mistaken_inputs(const Graph& graph) {
  for (const Graph::Leaf& leaf : graph.leaves()) {
    const ShardedParameter* parameter = ShardedParameter::of(leaf.tensor);
    if (parameter == nullptr || parameter->has_name() || !parameter->agreement().took_other_values) continue;
    fail(
        "a tensor of shape ", leaf.tensor.sizes(),
        " requires grad and was made in a zs::ZeroInit, so it was taken for a parameter and given "
        "rank 0's values. If it is an input, make it under zs::ZeroInit::Pause. If it belongs to a "
        "model with no engine, freeze that model or give it to zs::shard.");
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

}  // namespace

void Engine::State::backward(const at::Tensor& loss, std::optional<double> weight,
                             const BackwardOptions& options) {
  refuse_in_backward("engine.backward");
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) {
    fail(
        "engine.backward needs a loss with one element that requires grad. Take the mean, and "
        "check that grad mode is on and that some parameter is not frozen.");
  }
  // If the caller has a ZeroInit scope open, backward's tensors must not be deferred.
  const Scope pause(std::nullopt);
  follow_zero_grad();
  follow_model();
  const at::AutoGradMode record(true);
  const double units = accumulation_.add(loss, weight, groups_.all);
  const at::Tensor scaled = (loss.scalar_type() == at::kDouble ? loss : loss.to(at::kFloat)) *
                            (loss_scale_.value / static_cast<double>(plan_.accumulation) * units);
  // Between backward passes, `grad()` shows a marker, to which autograd must not add.
  for (const ParameterState& state : parameters_) {
    if (state.dropping_hook) state.dropping_hook->reinstall();
    if (!state.hook) continue;
    state.hook->hide_marker();
    state.hook->reinstall();
  }
  try {
    run_backward(scaled, options);
  } catch (...) {
    // Only some parameters have this micro-batch's gradient, so start the accumulation again.
    const auto restart = c10::make_scope_exit([this] {
      reducer_.clear();
      accumulation_.restart();
    });
    explain_if_out_of_memory();
    throw;
  }
  for (const ParameterState& state : parameters_) {
    if (state.hook) state.hook->show_marker();
  }
}

void Engine::State::run_backward(const at::Tensor& scaled, const BackwardOptions& options) {
  const Graph graph({scaled});
  refuse_mistaken_inputs(graph);
  reducer_.begin_backward(graph, accumulation_.at_last_micro_batch());
  const auto end = c10::make_scope_exit([this, outer = std::exchange(running_engine, this)] {
    running_engine = outer;
    in_backward_ = false;
    prefetcher_.end_backward(accumulation_.at_last_micro_batch());
  });
  GuardReplay replay(guarded_regions_->regions(), graph, groups_.all, reducer_, index_);
  // Ranks may use a parameter differently under a guard that is still open, so its reduction must
  // wait until backward has ended.
  for (ParameterState& state : parameters_) {
    if (state.sharded->guards().any()) reducer_.hold(state);
  }
  BufferKeeper buffers(model_);  // NOLINT(misc-const-correctness): `rerun` changes it.
  in_backward_ = true;
  passed_through_ = false;
  prefetcher_.begin_backward();
  backward_on_this_thread(scaled, options.retain_graph);
  replay.finish();
  reducer_.end_backward();
  for (const ParameterState& state : parameters_) refuse_bypassed_adapter(state, graph);
  buffers.restore();
}

void Engine::State::post_backward(ParameterState& state, at::Tensor gradient) {
  if (running_engine != nullptr && running_engine != this) {
    passed_through_ = true;
    return;
  }
  if (!in_backward_) {
    fail(state.sharded->label(),
         " got a gradient outside its engine's backward pass. Call "
         "engine.backward(loss) in place of loss.backward(), or freeze the model.");
  }
  if (!gradient.defined()) return;
  accumulation_.ignores_gradients() ? reducer_.note_delivered(state)
                                    : reducer_.post_backward(state, std::move(gradient));
}

/// Whether backward must gather the region's parameters as one unit.
bool Engine::State::replays(const GuardedRegion& region) const {
  if (&region.parameters.front()->groups().mesh != &mesh_.impl()) return false;
  // Below stage 3, the engine's own weights need no gathers in backward, and the order of
  // reductions is fixed anyway.
  const auto matters = [this](const ParameterPtr& parameter) {
    if (parameter->owner() == this) return plan_.reshard_weights;
    return groups_.all.size() > 1 && trains_ &&
           parameter->residency() != ShardedParameter::Residency::kPersistent;
  };
  return std::ranges::any_of(region.parameters, matters);
}

void Engine::State::refuse_in_backward(std::string_view use) const {
  if (in_backward_)
    fail(use,
         " was called from a hook, during the engine's backward pass. Call it after "
         "engine.backward has returned.");
}

/// Starts training the parameters that have been unfrozen. Throws if the model has changed in
/// another way.
void Engine::State::follow_model() {
  record_.check(model_);
  for (ParameterState& state : parameters_) follow_requires_grad(state);
}

void Engine::State::zero_grad() {
  refuse_in_backward("engine.zero_grad");
  for (const ParameterState& state : parameters_) {
    if (state.hook) state.hook->hide_marker();
  }
  follow_zero_grad();
}

/// A module's `zero_grad` changes only the markers. This applies that change to the real gradients.
void Engine::State::follow_zero_grad() {
  using Change = GradientHook::Change;
  bool all_changed = true;
  bool all_reset = true;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    ParameterState& state = parameters_[i];
    if (!state.hook) continue;
    const Change change = state.hook->take_change();
    all_changed = all_changed && change != Change::kNone;
    all_reset = all_reset && change == Change::kReset;
    if (change == Change::kNone || !reducer_.has_gradients()) continue;
    if (change == Change::kZeroed) reducer_.zero(state);
    if (change == Change::kReset) state.gradient = {};
    accumulation_.note_dropped(i);
    state.hook->show_marker();
  }
  if (!reducer_.has_gradients()) return;
  if (all_changed) accumulation_.forget_losses();
  if (all_reset) reducer_.clear();
}

}  // namespace zeroshard
