#include "engine/owned_model.h"

#include "base/fail.h"
#include "comm/schedule.h"
#include "engine/parameter_groups.h"
#include "model/placement.h"
#include "model/shard_model.h"
#include "parameter/materialize.h"
#include "parameter/unshard.h"

namespace zeroshard {
namespace {

ModelSizes sizes_of(const ParameterStates& parameters) {
  ModelSizes sizes;
  for (const ParameterState& state : parameters) {
    const int64_t numel = state.leaves.front().numel();
    int64_t& largest = state.names.size() > 1 ? sizes.largest_tied : sizes.largest_untied;
    largest = std::max(largest, numel);
    sizes.total += numel;
  }
  return sizes;
}

std::shared_ptr<SwapFile> swap_in(const std::optional<fs::path>& folder, const TrainingPlan& plan) {
  return folder ? SwapFile::in(*folder, plan.disk.window_bytes) : nullptr;
}

}  // namespace

void refuse_training_if_fixed(const ModelParameter& parameter) {
  if (parameter.adapter() != nullptr) {
    fail(parameter.names.front(),
         " has a LoRA adapter and requires grad, but only the adapter can be trained. Freeze the "
         "weight, or merge the adapter into it first.");
  }
  if (parameter.sharded->spec().encoding && parameter.sharded->store().padded().defined()) {
    fail(parameter.names.front(),
         " was frozen and so has been quantized, and cannot be trained now. Unfreeze it before its "
         "first use, or load its values again before you make the engine.");
  }
}

OwnedModel::OwnedModel(ModelView view, const std::vector<ModelParameter>& parameters,
                       const TrainingPlan& plan, ProcessGroups& groups, Stopwatch& stopwatch,
                       std::function<bool()> update_follows, std::function<bool()> awaits_step)
    : view_(std::move(view)),
      plan_(plan),
      groups_(groups),
      stopwatch_(stopwatch),
      update_follows_(std::move(update_follows)),
      awaits_step_(std::move(awaits_step)),
      weight_swap_(swap_in(plan.disk.weight_folder, plan)),
      optimizer_swap_(swap_in(plan.disk.optimizer_folder, plan)),
      parameters_(parameters.begin(), parameters.end()),
      prefetcher_(plan.gather_limits(sizes_of(parameters_), groups.device().is_cpu()),
                  parameters_.size()) {}

OwnedModel::~OwnedModel() {
  // Other ranks may still be using the model, and their gathers depend on the prefetcher.
  for (const ParameterState& state : parameters_) {
    if (state.sharded && state.sharded->owner() == this)
      state.sharded->gather_task().finish_serving();
  }
  if (writes_) writes_->finish_serving();
}

void OwnedModel::shard(std::vector<ModelParameter>& parameters,
                       const std::vector<at::Tensor>& fp32_parameters, ModelBackup& backup) {
  const Placement wanted = Placement::of_engine(plan_, groups_, weight_swap_);
  const auto stays_fp32 = find_in_lists(parameters_, {fp32_parameters}, "fp32_parameters");
  const bool has_base = is_fine_tuned(view_, parameters);
  int64_t kept_elements = 0;
  adopt_parameters(parameters, list_buffers(view_), groups_.all, [&](size_t index) {
    ParameterState& state = parameters_[index];
    const ShardingSpec present = present_spec(parameters[index], groups_);
    backup.add(parameters[index], present);
    const auto is_persistent = [&] {
      return state.is_persistent = plan_.keeps_whole(state.slice().shape, kept_elements);
    };
    // Otherwise a save would round what was never trained. A base has its own files instead.
    const bool keeps_values =
        !has_base && !state.wants_training() && state.given_dtype == at::kFloat;
    return place(present, wanted,
                 {&parameters[index], stays_fp32[index].has_value(), keeps_values, is_persistent});
  });
  for (size_t i = 0; i < parameters.size(); ++i) {
    parameters_[i].sharded = parameters[i].sharded;
    index_[parameters[i].sharded.get()] = &parameters_[i];
    id_ = std::min(id_, parameters[i].sharded->id());
  }
}

void OwnedModel::attach() {
  std::vector<ParameterPtr> all;
  std::vector<ParameterPtr> resharded;
  for (const ParameterState& state : parameters_) {
    const ParameterPtr& parameter = all.emplace_back(state.sharded);
    attachments_.push_back(parameter->attach(*this));
    (state.is_persistent ? persistent_ : resharded).push_back(parameter);
  }
  agree_on_recipes(all);
  materialize(resharded);
  make_persistent(persistent_);
  const auto before = [this] {
    prefetcher_.drop();
    if (plan_.offloads_optimizer()) Fence(groups_.device()).block_host();
  };
  writes_.emplace(std::move(all), groups_, id_, before,
                  [this](ShardedParameter& parameter) { after_guarded_write(parameter); });
}

void OwnedModel::keep() {
  record_ = ModelRecord(view_);
  for (const ParameterState& state : parameters_) state.sharded->unrounded().drop();
  // When the engine ends, a model that was never resharded or split becomes an ordinary one again.
  // Only a sharded parameter can be quantized or have an adapter, so such a model stays sharded.
  const auto must_stay_sharded = [](const ParameterState& state) {
    return state.sharded->spec().encoding || state.adapter() != nullptr;
  };
  if (!plan_.reshard_weights && groups_.tensor.size() == 1 && plan_.expert_size == 1 &&
      std::ranges::none_of(parameters_, must_stay_sharded)) {
    for (ShardedParameter::Attachment& attachment : attachments_) attachment.end_as_ordinary();
  }
}

std::set<SwapFile*> OwnedModel::swap_files() const {
  std::set files{weight_swap_.get(), optimizer_swap_.get()};
  files.erase(nullptr);
  return files;
}

void OwnedModel::end_backward(bool update_follows) {
  const std::scoped_lock lock(Schedule::get().mutex());
  prefetcher_.end_backward(update_follows);
}

void OwnedModel::refuse_in_backward(std::string_view use) const {
  if (in_backward_)
    fail(use,
         " was called from a hook, during a backward pass. Call it after backward has returned.");
}

void OwnedModel::after_update(std::span<ParameterState* const> changed) {
  std::vector<ParameterPtr> persistent;
  for (const ParameterState* state : changed) {
    if (state->is_persistent) persistent.push_back(state->sharded);
  }
  const Stopwatch::Section timed(&stopwatch_, &Stopwatch::gathering);
  refresh_unsharded(persistent);
}

void OwnedModel::start_unshard(ShardedParameter& parameter, const TaskContext& context) {
  prefetcher_.start_unshard(parameter, context);
}

bool OwnedModel::expects(const ShardedParameter& parameter) const {
  return prefetcher_.expects(parameter);
}

void OwnedModel::note_routing(const ShardedParameter& stack, std::span<const int64_t> tokens) {
  std::vector<int64_t>& sums = index_.at(&stack)->routed_tokens;
  sums.resize(tokens.size());
  std::ranges::transform(sums, tokens, sums.begin(), std::plus());
}

void OwnedModel::check_write(const ShardedParameter& parameter, std::string_view op) {
  if (in_backward_ || Together::is_open() || awaits_step_()) {
    fail(
        op, " writes to ", parameter.label(),
        ", which an engine owns, between a backward pass and its update. Only that engine, or "
        "zeroshard's Optimizer around yours, may take steps. For other changes at that time, use a "
        "writable GatheredParameters guard.");
  }
  if (parameter.spec().encoding) {
    fail(op, " writes to ", parameter.label(),
         ", which is quantized and would be rounded again. To merge adapters into it, export the "
         "model with `merge`.");
  }
}

void OwnedModel::write(ShardedParameter& parameter, at::Tensor values, at::Tensor unrounded) {
  writes_->write(parameter, std::move(values), std::move(unrounded));
}

void OwnedModel::after_guarded_write(ShardedParameter& parameter) {
  const LocalVector& master = index_.at(&parameter)->optimizer.master;
  // An element that the guard did not change keeps the extra precision that only the master has.
  if (master.defined() && master.dtype() == parameter.dtype()) {
    master.copy_from(parameter.shard());
  } else if (master.defined()) {
    master.for_each_piece(Direction::kReadWrite, [&](const at::Tensor& piece, Range part) {
      piece.copy_(parameter.unrounded().read(parameter.shard(), part, piece));
    });
  }
  parameter.unrounded().drop();
}

LocalVector OwnedModel::master(const ShardedParameter& parameter) {
  return index_.at(&parameter)->weight();
}

at::ScalarType OwnedModel::given_dtype(const ShardedParameter& parameter) const {
  return index_.at(&parameter)->given_dtype;
}

void OwnedModel::flush_swap_files() const {
  for (SwapFile* file : swap_files()) file->flush();
}

void OwnedModel::refuse_if_half_loaded(std::string_view use) const {
  if (!half_loaded.weights && !half_loaded.optimizer) return;
  fail(use, " cannot go on, because a load failed after it had overwritten a part of the ",
       half_loaded.optimizer ? "weights and optimizer state" : "weights",
       ". Call engine.load_checkpoint with an intact checkpoint.");
}

void OwnedModel::release_weights(std::string_view use) {
  refuse_in_backward(use);
  for (const ParameterState& state : parameters_) {
    if (!state.sharded->guards().any()) continue;
    fail(use, " would change ", state.sharded->label(),
         " while a GatheredParameters guard holds it. End the guard first.");
  }
  const Together together(groups_.all, std::string(use));
  const std::scoped_lock lock(Schedule::get().mutex());
  // A prefetched or held copy would keep the old values.
  prefetcher_.drop();
  for (const ParameterState& state : parameters_) state.sharded->reshard();
}

void OwnedModel::before_write(std::string_view use) {
  release_weights(use);
  // An upload to the device may still be reading an offloaded shard or master.
  if (plan_.offloads_optimizer()) Fence(groups_.device()).block_host();
}

void OwnedModel::after_write() {
  refresh_unsharded(persistent_);
  flush_swap_files();
}

}  // namespace zeroshard
