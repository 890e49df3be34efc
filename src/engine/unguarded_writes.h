#pragma once

#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// Carries one rank's write to a weight of an engine's model to all ranks, as when a program merges
/// adapters or swaps in an average. A write waits until no rank is in a pass. If several ranks
/// write to one weight at once, their values must be equal.
class UnguardedWrites {
 public:
  /// `before` is called on every rank before a shard changes, and `after` when it has.
  UnguardedWrites(std::vector<ParameterPtr> parameters, ProcessGroups& groups, int64_t model,
                  std::function<void()> before, std::function<void(ShardedParameter&)> after);

  /// See `ParameterOwner::write`.
  void write(const ShardedParameter& parameter, at::Tensor values, at::Tensor unrounded);
  void finish_serving() const { task_.finish_serving(); }

 private:
  struct Write {
    int64_t parameter;  // Its index.
    at::Tensor values;
    at::Tensor unrounded;
  };

  void run(const TaskContext& context);

  std::vector<ParameterPtr> parameters_;
  Group& ranks_;
  std::function<void()> before_;
  std::function<void(ShardedParameter&)> after_;
  std::optional<Write> wanted_;
  Task task_;
};

}  // namespace zeroshard
