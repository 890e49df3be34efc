#pragma once

#include <set>

#include "device/swap_file.h"
#include "engine/parameter_state.h"
#include "engine/prefetcher.h"
#include "engine/unguarded_writes.h"
#include "model/model_backup.h"
#include "model/model_record.h"
#include "parameter/owner.h"

namespace zeroshard {

/// A model that an engine has taken over. It owns the parameters' states and their placement,
/// decides when weights are gathered, and says when they may be written. Destroying it gives the
/// model back. parameter/owner.h documents the methods that the lower layers call.
class OwnedModel final : public ParameterOwner {
 public:
  /// Changes nothing in the model yet. `update_follows` says whether the weights will change after
  /// the present micro-batch, and `awaits_step` whether this rank's backward pass has yet to be
  /// used.
  OwnedModel(ModelView view, const std::vector<ModelParameter>& parameters,
             const TrainingPlan& plan, ProcessGroups& groups, Stopwatch& stopwatch,
             std::function<bool()> update_follows, std::function<bool()> awaits_step);

  OwnedModel(const OwnedModel&) = delete;
  OwnedModel& operator=(const OwnedModel&) = delete;
  ~OwnedModel() override;

  // Taking the model over, in this order. The first two are collective.

  /// Gives each parameter the groups, the dtype and the offload that the plan asks for.
  void shard(std::vector<ModelParameter>& parameters,
             const std::vector<at::Tensor>& fp32_parameters, ModelBackup& backup);
  /// Becomes each parameter's owner, and materializes it as a shard or as a persistent copy.
  void attach();
  /// Call one of these two last.
  void keep();
  void abandon() { attachments_.clear(); }

  /// The lowest ID of the parameters, which tells the model from the others of its mesh.
  int64_t id() const { return id_; }
  const ModelView& view() const { return view_; }
  ModelRecord& record() { return record_; }
  const ModelRecord& record() const { return record_; }
  ParameterStates& parameters() { return parameters_; }
  const ParameterStates& parameters() const { return parameters_; }
  const ParameterIndex& index() const { return index_; }
  const TrainingPlan& plan() const { return plan_; }
  /// For collectives over the whole model. Gathers and reductions use each parameter's own groups.
  ProcessGroups& groups() const { return groups_; }

  /// The file for the optimizer's state and the gradients. Null unless they are on disk.
  const std::shared_ptr<SwapFile>& optimizer_swap() const { return optimizer_swap_; }
  std::set<SwapFile*> swap_files() const;
  /// Blocks until offloaded state has been written. Throws if the disk has failed.
  void flush_swap_files() const;

  /// Whether this rank is in a backward pass of its own.
  void set_in_backward(bool in_backward) { in_backward_ = in_backward; }
  /// Collective. Reshards what the backward pass has left gathered.
  void end_backward(bool update_follows);
  void refuse_in_backward(std::string_view use) const;
  /// Collective. Reshards what has been gathered between uses. Throws if the weights may not change
  /// now.
  void release_weights(std::string_view use);
  /// Collective. Each rank has changed only its own shard of the `changed` parameters.
  void after_update(std::span<ParameterState* const> changed);

  /// What a load that failed halfway has left as a mixture of old and new values.
  struct {
    bool weights = false;
    bool optimizer = false;
  } half_loaded;

  void start_unshard(ShardedParameter& parameter, const TaskContext& context) override;
  bool update_follows() const override { return update_follows_(); }
  bool expects(const ShardedParameter& parameter) const override;
  void note_routing(const ShardedParameter& stack, std::span<const int64_t> tokens) override;
  Stopwatch& stopwatch() override { return stopwatch_; }
  void check_write(const ShardedParameter& parameter, std::string_view op) override;
  void write(ShardedParameter& parameter, at::Tensor values, at::Tensor unrounded) override;
  void after_guarded_write(ShardedParameter& parameter) override;
  LocalVector master(const ShardedParameter& parameter) override;
  at::ScalarType given_dtype(const ShardedParameter& parameter) const override;
  void refuse_if_half_loaded(std::string_view use) const override;
  void refuse_if_model_changed() const override { record_.check(view_); }
  void before_write(std::string_view use) override;
  void after_write() override;
  void after_failed_write() override { half_loaded.weights = true; }

 private:
  ModelView view_;
  ModelRecord record_;
  const TrainingPlan& plan_;
  ProcessGroups& groups_;
  Stopwatch& stopwatch_;
  std::function<bool()> update_follows_;
  std::function<bool()> awaits_step_;
  std::shared_ptr<SwapFile> weight_swap_;  // Null unless the shards are on disk.
  std::shared_ptr<SwapFile> optimizer_swap_;
  ParameterStates parameters_;
  ParameterIndex index_;
  std::vector<ParameterPtr> persistent_;
  Prefetcher prefetcher_;
  std::optional<UnguardedWrites> writes_;
  int64_t id_ = INT32_MAX;
  bool in_backward_ = false;
  // They come last, and so end before the members that the parameters call into.
  std::vector<ShardedParameter::Attachment> attachments_;
};

/// Throws if the parameter has an adapter or has been quantized, and so cannot be trained.
void refuse_training_if_fixed(const ModelParameter& parameter);

}  // namespace zeroshard
