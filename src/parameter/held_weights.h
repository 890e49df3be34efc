#pragma once

#include <unordered_map>

#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// The gathered weights that this rank keeps for itself, and can use again with no other rank:
/// those of its latest operation, so that a loop over one weight gathers it once, and those that it
/// has used under a KeepWeights guard. There is one for the process, under the Schedule's mutex.
class HeldWeights {
 public:
  static HeldWeights& get();

  bool has(ShardedParameter& parameter) const;
  /// Call this before an operation gathers anything. Lets go of the weights of earlier operations.
  void begin_operation(Parameters operands);
  /// Call this when the parameter has been gathered for this rank.
  void add(ShardedParameter& parameter);
  /// Reshards the parameter, unless this rank or all ranks still hold it.
  void reshard_if_unheld(ShardedParameter& parameter) const;
  void release_latest() { begin_operation({}); }
  void forget(ShardedParameter& parameter);

  /// The calls nest. The second returns whether a weight came from other ranks in between.
  void begin_keeping() { ++keeping_; }
  bool end_keeping();

 private:
  std::vector<ShardedParameter*> latest_;
  std::unordered_map<ShardedParameter*, int64_t> kept_;  // Each with its bytes.
  int64_t kept_bytes_ = 0;
  std::optional<int64_t> budget_;  // Found when the first weight is kept.
  int keeping_ = 0;
  bool has_gathered_ = false;
};

}  // namespace zeroshard
