#pragma once

// The "training" object of a checkpoint's manifest.

#include "base/json.h"
#include "engine/parameter_state.h"
#include "optim/loss_scale.h"

namespace zeroshard {

struct Counters {
  int64_t steps = 0;
  int64_t updates = 0;  // The steps that were not skipped.
  int64_t skips_in_a_row = 0;
};

/// The numbers that an engine needs, besides its tensors, to go on where another engine stopped.
struct TrainingState {
  Counters counters;
  LossScale loss_scale;
  std::vector<GroupSettings> groups;
  double weight_unit = 0;  // See `Accumulation::unit`.
};

json::object describe_training(const TrainingState& training, const TrainingPlan& plan,
                               const ParameterStates& parameters);

/// The inverse. Throws, naming the checkpoint `origin`, unless `saved` suits an engine with
/// these parameters, whose state is now `present`.
TrainingState parse_training(const json::object& saved, const std::string& origin,
                             const TrainingState& present, const ParameterStates& parameters,
                             bool keep_group_settings);

}  // namespace zeroshard
