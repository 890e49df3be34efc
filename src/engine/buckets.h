#pragma once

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

/// What a rank knows of how backward delivers one parameter's gradient.
struct Delivery {
  /// Gradients with a higher turn are complete earlier. It is -1 for a gradient that does not come.
  int64_t turn = -1;
  /// How many times autograd hands over a part of the gradient.
  int64_t parts = 0;
};

/// Collective over `ranks`. Returns the first rank's `own`, which has one entry for each parameter.
std::vector<Delivery> first_ranks_deliveries(std::vector<Delivery> own, Group& ranks);

/// Divides the trained parameters into buckets, in the order in which their gradients are complete.
std::vector<Bucket> plan_buckets(ParameterStates& parameters, std::span<const Delivery> deliveries,
                                 const TrainingPlan& plan, const Group& ranks);

}  // namespace zeroshard
