#pragma once

#include "config/plan.h"
#include "device/swap_file.h"
#include "optim/weight_writer.h"

namespace zeroshard {

/// Turns reduced gradients into new weights. It owns the groups' settings, and makes and changes
/// each parameter's OptimizerState. A group is updated by a fused kernel, by Muon or by a Plugin.
class Updater {
 public:
  /// `swap` is null unless the state is on disk.
  Updater(const TrainingPlan& plan, std::shared_ptr<SwapFile> swap)
      : plan_(plan), swap_(std::move(swap)) {}

  const std::vector<GroupSettings>& groups() const { return groups_; }
  void set_groups(std::vector<GroupSettings> groups);

  /// What `prepare` will allocate for the parameter.
  int64_t bytes_for(const ShardedParameter& parameter, const OptimizerState& state) const;
  /// Allocates the moments, and the master weights if the parameter needs them. All ranks must
  /// prepare the parameters in the same order.
  void prepare(const ShardedParameter& parameter, OptimizerState& state);
  /// Keeps the fp32 values of a parameter that is not trained, in host memory or on disk.
  void add_frozen_master(const ShardedParameter& parameter, OptimizerState& state) const;

  /// Updates the master weights and the shards. Collective if any parameter is needed whole.
  void step(std::span<const ParameterUpdate> updates);
  /// Restores what `OptimizerState::by_name` returned. An empty `saved` resets the state.
  void restore(const ShardedParameter& parameter, OptimizerState& state,
               const NamedVectors& saved) const;

 private:
  OptimizerSettings::Kind kind_of(const OptimizerState& state) const;
  std::vector<std::string> moment_names(const OptimizerState& state) const;
  bool encodes_moments(const ShardedParameter& parameter, const OptimizerState& state) const;
  void add_master(const ShardedParameter& parameter, OptimizerState& state) const;
  void add_moment(const ShardedParameter& parameter, OptimizerState& state,
                  const std::string& name) const;
  UpdateRule rule_for(const ParameterUpdate& update, bool starts_momentum) const;

  const TrainingPlan& plan_;
  std::vector<GroupSettings> groups_;
  std::shared_ptr<SwapFile> swap_;
  std::vector<int64_t> owned_elements_;  // By rank: of the parameters that it updates whole.
  WeightWriter writer_;
};

}  // namespace zeroshard
