#pragma once

#include "engine/graph.h"
#include "parameter/guarded_region.h"
#include "parameter/unshard.h"

namespace zeroshard {

/// Repeats the forward pass's guards during one backward pass. When backward enters a guarded
/// region, all the region's parameters are gathered, and when it leaves the region, they are let
/// go.
class GuardReplay {
 public:
  /// A region is replayed if the graph passes through it.
  GuardReplay(std::vector<std::shared_ptr<GuardedRegion>> candidates, const Graph& graph);
  GuardReplay(const GuardReplay&) = delete;
  GuardReplay& operator=(const GuardReplay&) = delete;

 private:
  /// Backward runs the nodes by falling sequence number, so it enters a region at the region's end.
  struct Boundary {
    uint64_t sequence;
    size_t region;
    bool enters;
  };

  /// Passes every boundary at or above `sequence` that has not been passed yet.
  void pass_boundaries(uint64_t sequence);

  std::vector<std::shared_ptr<GuardedRegion>> regions_;
  std::vector<std::optional<UnshardGuard>> unsharded_;  // For each region, while backward is in it.
  std::vector<Boundary> boundaries_;                    // In the order of backward.
  size_t passed_ = 0;
  // The hooks in the graph hold this pointer weakly, because the graph may outlive this object.
  std::shared_ptr<GuardReplay*> self_ = std::make_shared<GuardReplay*>(this);
};

}  // namespace zeroshard
