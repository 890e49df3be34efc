#pragma once

#include "config/settings.h"
#include "optim/plugin.h"
#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// How the parameters of one group are updated now. A program may change it between any two steps.
struct GroupSettings {
  /// Where a setting comes from, which decides whether a checkpoint's value replaces it.
  enum class Source : uint8_t { kDefault, kConfig, kGroup };

  /// "Adam", "SGD", "Muon" or "plug-in". The state of one kind cannot be loaded into another.
  std::string kind() const {
    constexpr std::array kNames{"Adam", "SGD", "Muon"};
    return plugin ? "plug-in" : kNames.at(static_cast<size_t>(rule.kind));
  }

  double rate = 0;
  double weight_decay = 0;
  OptimizerSettings rule;
  std::shared_ptr<Plugin> plugin;  // If set, it replaces `rule`.
  Source rate_source = Source::kDefault;
  Source decay_source = Source::kDefault;
};

/// What the optimizer keeps for one parameter. The engine sets the first three members, and only
/// the Updater changes the others. Each vector covers this rank's range.
struct OptimizerState {
  /// The most precise copy of the rank's weights, which is the copy that the optimizer updates.
  LocalVector weight(const ShardedParameter& parameter) const {
    return master.defined() ? master : parameter.shard();
  }
  /// This rank's state under PyTorch's names: vectors and scalars or, with an `owner`, tensors of
  /// any shape. The vectors of the built-in optimizers are the moments themselves, and not copies.
  NamedVectors by_name() const;
  /// The size of all that the state holds.
  int64_t bytes() const;

  size_t group = 0;        // An index into the updater's groups.
  at::Tensor listed;       // The tensor by which that group knows the parameter.
  bool is_matrix = false;  // Whether Muon suits the parameter.

  bool prepared = false;  // A frozen parameter has at most a `master`.
  OptimizerSettings::Kind kind = OptimizerSettings::Kind::kAdam;
  LocalVector master;  // Undefined unless the precision is mixed, or the optimizer is offloaded.
  NamedVectors moments;
  std::vector<LocalVector> encoded;  // For 8-bit Adam: the bytes of which `moments` are views.
  bool moments_are_zero = true;      // No update or load has written the moments yet.
  int64_t updates = 0;

  std::shared_ptr<Plugin> plugin;  // If set, it replaces `kind`, `moments` and `updates`.
  /// The rank of the mesh that updates the parameter whole, and keeps the plug-in's state for it.
  std::optional<int> owner;
  std::optional<NamedTensors> loaded;  // The plug-in takes this state in its next step.
};

/// One parameter's part in a step.
struct ParameterUpdate {
  /// This rank's range of the gradient, still to be multiplied by `scale`.
  LocalVector own_gradient() const { return gradient[{0, parameter->range().size()}]; }

  const ShardedParameter* parameter;
  OptimizerState* state;
  LocalVector gradient;
  double scale;
  double rate;
};

}  // namespace zeroshard
