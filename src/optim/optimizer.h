#pragma once

#include <map>
#include <set>

#include <torch/optim/optimizer.h>

#include "config/plan.h"
#include "device/piece_stream.h"
#include "device/swap_file.h"
#include "kernels/update.h"
#include "model/model_view.h"
#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// What the optimizer keeps for one parameter. Each tensor is a vector over this rank's range.
struct OptimizerState {
  /// The most precise copy of the rank's weights, which is the copy that the optimizer updates.
  LocalVector weight(const ShardedParameter& parameter) const {
    return master.defined() ? master : parameter.shard();
  }
  /// The state under PyTorch's names: vectors, and scalars such as "step". The vectors of the
  /// built-in optimizers are the moments themselves, and not copies.
  NamedVectors by_name() const;
  /// The size of all that the state holds.
  int64_t bytes() const;

  bool prepared = false;  // A frozen parameter has only `group`, and perhaps `master`.
  size_t group = 0;       // An index into the optimizer's groups.
  LocalVector master;     // Undefined unless the precision is mixed, or the optimizer is offloaded.
  NamedVectors moments;
  std::vector<LocalVector> encoded;  // For 8-bit Adam: the bytes of which `moments` are views.
  bool moments_are_zero = true;      // No update or load has written the moments yet.
  int64_t updates = 0;
  std::unique_ptr<torch::optim::Optimizer> plugin;  // If set, it replaces `moments` and `updates`.
};

/// Updates this rank's range of each parameter, on the device or the host that holds the state.
class Optimizer {
 public:
  /// Where a setting comes from, which decides whether a checkpoint's value replaces it.
  enum class Origin : uint8_t { kDefault, kConfig, kGroup };
  /// The settings of one parameter group.
  struct Group {
    double rate;
    double weight_decay;
    Origin rate_origin = Origin::kDefault;
    Origin decay_origin = Origin::kDefault;
  };
  /// Makes the user's own optimizer for one vector of weights.
  using PluginFactory =
      std::function<std::unique_ptr<torch::optim::Optimizer>(const at::Tensor&, const Group&)>;

  /// Without a `factory`, the optimizer is the Adam or SGD that the plan describes.
  Optimizer(const TrainingPlan& plan, std::vector<Group> groups, PluginFactory factory);

  /// Throws if the user's own optimizer would give other results on shards than on whole
  /// parameters.
  void check_plugin(at::Device device) const;

  /// "Adam", "SGD" or "plug-in". The state of one kind cannot be loaded into another.
  std::string kind() const;
  const std::vector<Group>& groups() const { return groups_; }
  void set_groups(std::vector<Group> groups) { groups_ = std::move(groups); }

  /// The file that holds the state and the gradients. Null unless they are on disk.
  const std::shared_ptr<SwapFile>& swap() const { return swap_; }
  /// What `prepare` will allocate for the parameter.
  int64_t bytes_for(const ShardedParameter& parameter) const;
  /// Allocates the moments, and the master weights if the parameter needs them.
  void prepare(const ShardedParameter& parameter, OptimizerState& state) const;
  /// Keeps the fp32 values of a parameter that is not trained, in host memory or on disk.
  void add_frozen_master(const ShardedParameter& parameter, OptimizerState& state) const;
  /// Updates the master weights and the shard, with `gradient` multiplied by `scale`. The new
  /// values are in place only after `finish_updates`.
  void update(const ShardedParameter& parameter, OptimizerState& state, const LocalVector& gradient,
              double rate, double scale);
  /// Updates the last pieces of state on disk. Launches the updates on a GPU, all together, and
  /// makes the current stream wait for the weights that an offloaded optimizer is uploading. The
  /// host does not wait.
  void finish_updates();
  /// The names that `by_name` gives a plug-in's state in this group after a step. Nullopt for a
  /// built-in optimizer.
  std::optional<std::set<std::string>> plugin_keys(size_t group, at::Device device) const;
  /// Restores what `OptimizerState::by_name` returned. An empty `saved` resets the state.
  void restore(const ShardedParameter& parameter, OptimizerState& state,
               const NamedVectors& saved) const;

 private:
  UpdateRule rule(const OptimizerState& state, double rate, double scale) const;
  void make_plugin(const ShardedParameter& parameter, OptimizerState& state) const;

  std::vector<std::string> moment_names() const;
  bool encodes_moments(const ShardedParameter& parameter) const;
  /// Updates `tensors`, which are one piece of the parameter's vectors, and that piece of `shard`.
  void update_piece(const ShardedParameter& parameter, const OptimizerState& state, Update tensors,
                    const at::Tensor& shard, double rate);

  const TrainingPlan& plan_;
  std::vector<Group> groups_;
  PluginFactory factory_;
  std::shared_ptr<SwapFile> swap_;
  PieceStream stream_;
  std::vector<Update> queued_;                  // The updates for the next launch on the GPU.
  std::map<const SideStream*, Fence> uploads_;  // The end of the latest upload on each stream.
};

}  // namespace zeroshard
