#pragma once

#include <cmath>

#include "config/settings.h"

namespace zeroshard {

/// The factor by which the loss is multiplied, so that small fp16 gradients do not underflow. A
/// dynamic scale follows DeepSpeed's rule: it halves after overflows, and doubles after a run of
/// clean steps.
struct LossScale {
  explicit LossScale(const LossScaleSettings& settings)
      : settings(settings),
        dynamic(settings.fixed == 0),
        value(dynamic ? std::exp2(settings.initial_power) : settings.fixed),
        tolerated(settings.hysteresis) {}

  /// Call after a step whose gradients were not finite. Returns whether a lower scale may still
  /// help.
  bool overflowed() {
    if (!dynamic) return false;
    clean_steps = 0;
    if (tolerated > 1) {
      --tolerated;
    } else if (value <= settings.minimum) {
      return false;
    } else {
      value = std::max(value / 2, settings.minimum);
    }
    return true;
  }

  /// Call after a step that updated the weights.
  void succeeded() {
    if (!dynamic) return;
    const bool doubles = clean_steps > 0 && clean_steps % settings.window == 0;
    if (doubles) value *= 2;
    if (doubles || settings.consecutive_hysteresis) tolerated = settings.hysteresis;
    ++clean_steps;
  }

  LossScaleSettings settings;
  bool dynamic;
  double value;
  int64_t tolerated;        // The scale halves at an overflow that finds this count at 1 or less.
  int64_t clean_steps = 0;  // Since the last overflow.
};

}  // namespace zeroshard
