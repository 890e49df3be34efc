#pragma once

#include "engine/reducer.h"
#include "parameter/owner.h"
#include "parameter/unshard.h"

namespace zeroshard {

using ParameterIndex = std::unordered_map<const Page*, ParameterState*>;

/// Takes backward through the stretches where ranks diverged. On reaching one it gathers all its
/// parameters, and on leaving it reports all their gradients ready, so the collectives are the same
/// whichever of them a rank used.
class GuardReplay {
 public:
  /// Collective if `candidates` is not empty. Those that no rank's graph crosses are passed over.
  GuardReplay(const std::vector<std::shared_ptr<GuardedRegion>>& candidates, const Graph& graph,
              Group& group, Reducer& reducer, const ParameterIndex& slots);

  GuardReplay(const GuardReplay&) = delete;
  GuardReplay& operator=(const GuardReplay&) = delete;

  /// Passes the boundaries that this rank's graph did not reach.
  void finish() { (*pass_)(0); }

 private:
  struct Boundary {
    uint64_t sequence;
    size_t divergence;
    bool enters;
  };

  std::vector<std::shared_ptr<GuardedRegion>> divergences_;
  std::vector<std::optional<UnshardGuard>> leases_;
  std::vector<Boundary> boundaries_;  // In the order of backward.
  size_t passed_ = 0;
  // The graph's hooks hold it weakly, because a graph may outlive this pass.
  std::shared_ptr<std::function<void(uint64_t)>> pass_;
};

}  // namespace zeroshard
