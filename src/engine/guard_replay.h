#pragma once

#include "engine/reducer.h"
#include "parameter/guarded_region.h"
#include "parameter/unshard.h"

namespace zeroshard {

/// Repeats the forward pass's GatheredParameters guards during one backward pass. When backward
/// enters a guarded region, all the region's parameters are gathered. When backward leaves the
/// region, they are resharded and their gradients count as ready. The collectives are then the same
/// on every rank, whichever of those parameters a rank used.
class GuardReplay {
 public:
  /// Collective if `candidates` is not empty. A region is replayed if any rank's graph passes
  /// through it. `reducer` is null for a pass that accumulates no gradients.
  GuardReplay(const std::vector<std::shared_ptr<GuardedRegion>>& candidates, const Graph& graph,
              Group& group, Reducer* reducer, const ParameterIndex& index);
  GuardReplay(const GuardReplay&) = delete;
  GuardReplay& operator=(const GuardReplay&) = delete;

  /// Call after backward. Passes the boundaries that this rank's graph did not reach.
  void finish() { pass_boundaries(0); }

 private:
  /// Backward runs the nodes by falling sequence number, so it enters a region at the region's end.
  struct Boundary {
    uint64_t sequence;
    size_t region;
    bool enters;
  };

  /// Passes every boundary at or above `sequence` that has not been passed yet.
  void pass_boundaries(uint64_t sequence);

  Reducer* reducer_;
  const ParameterIndex& index_;
  std::vector<std::shared_ptr<GuardedRegion>> regions_;
  std::vector<std::optional<UnshardGuard>> unsharded_;  // For each region, while backward is in it.
  std::vector<Boundary> boundaries_;                    // In the order of backward.
  size_t passed_ = 0;
  // The hooks in the graph hold this pointer weakly, because the graph may outlive this object.
  std::shared_ptr<GuardReplay*> self_ = std::make_shared<GuardReplay*>(this);
};

}  // namespace zeroshard
