#pragma once

#include "engine/graph.h"
#include "engine/parameter_state.h"

namespace zeroshard {

/// Parameters whose gradients are reduced together, by one coalesced collective. The parameters of
/// a bucket have the same dtype and the same process groups.
struct Bucket {
  const ShardedParameter& first() const { return *members.front()->sharded; }

  std::vector<ParameterState*> members;
  int64_t elements = 0;
  std::string label;
};

/// Collective over `ranks`. Divides the trained parameters into buckets, in the order in which
/// backward completes their gradients in the first rank's `graph`. Every rank gets the same result.
std::vector<Bucket> plan_buckets(ParameterStates& parameters, const Graph& graph,
                                 const TrainingPlan& plan, Group& ranks);

}  // namespace zeroshard
