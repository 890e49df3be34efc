#pragma once

#include "config/settings.h"

namespace zeroshard {

/// DeepSpeed's rate for the update that follows `updates` applied ones, in the group whose own rate
/// is `base`. The settings are resolved.
double scheduled_rate(const ScheduleSettings& schedule, int64_t updates, size_t group, double base);

}  // namespace zeroshard
