#pragma once

#include <zeroshard/engine.h>

#include "config/settings.h"
#include "engine/parameter_state.h"
#include "kernels/update.h"

namespace zeroshard {

/// Updates each slot's range of its parameter, where the optimizer state lives.
class Optimizer {
 public:
  struct Group {
    double rate;
    double weight_decay;
  };

  Optimizer(const Settings& settings, ProcessGroups& mesh_groups, const EngineOptions& options);

  /// Allocates the moments, and the master if the slot needs one.
  void prepare(ParameterState& slot) const;
  /// The gradient counts `scale` times. The result reaches the device by `finish`.
  void update(ParameterState& slot, double rate, double scale);
  void finish();

  /// The slot's state by name: vectors over its range, and scalars. The vectors of the built-in
  /// optimizers are not copies.
  static NamedTensors state(const ParameterState& slot);
  /// The inverse. An empty `state` starts afresh.
  void restore(ParameterState& slot, const NamedTensors& state) const;
  /// "Adam", "SGD" or "plug-in": state of one kind does not suit another.
  std::string kind() const;

  std::vector<Group> groups;

 private:
  UpdateRule rule(const ParameterState& slot, double rate, double scale) const;
  void plug_in(ParameterState& slot) const;

  const Settings& settings_;
  ProcessGroups& mesh_groups_;
  decltype(EngineOptions::optimizer) factory_;
  Fence uploaded_;
};

}  // namespace zeroshard
