#pragma once

#include <zeroshard/engine.h>

#include "config/settings.h"
#include "engine/slot.h"
#include "kernels/update.h"

namespace zeroshard {

/// Updates each slot's range of its parameter, where the optimizer state lives.
class Optimizer {
 public:
  struct Group {
    double rate;
    double weight_decay;
  };

  Optimizer(const Settings& settings, Topology& topology, const EngineOptions& options);

  /// Allocates the moments, and the master if the slot needs one.
  void prepare(Slot& slot) const;
  /// The gradient counts `scale` times. The result reaches the device by `finish`.
  void update(Slot& slot, double rate, double scale);
  void finish();

  /// The slot's state by name: vectors over its range, and scalars. The vectors of the built-in
  /// optimizers are not copies.
  static NamedTensors state(const Slot& slot);
  /// The inverse. An empty `state` starts afresh.
  void restore(Slot& slot, const NamedTensors& state) const;
  /// "Adam", "SGD" or "plug-in": state of one kind does not suit another.
  std::string kind() const;

  std::vector<Group> groups;

 private:
  UpdateRule rule(const Slot& slot, double rate, double scale) const;
  void plug_in(Slot& slot) const;

  const Settings& settings_;
  Topology& topology_;
  decltype(EngineOptions::optimizer) factory_;
  Fence uploaded_;
};

}  // namespace zeroshard
