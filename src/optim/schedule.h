#pragma once

#include "config/plan.h"

namespace zeroshard {

/// The learning rate that DeepSpeed's scheduler gives the next update, after `updates` have been
/// applied. `base` is the configured rate of the parameter group whose index is `group`.
double scheduled_rate(const TrainingPlan& plan, int64_t updates, size_t group, double base);

}  // namespace zeroshard
