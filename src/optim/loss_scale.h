#pragma once

#include <cmath>

#include "config/settings.h"

namespace zeroshard {

/// DeepSpeed's loss scale. It is 1 unless the precision is fp16.
struct LossScale {
  LossScale(const LossScaleSettings& settings, bool fp16)
      : settings(settings), dynamic(fp16 && settings.fixed == 0), tolerated(settings.hysteresis) {
    if (fp16) value = dynamic ? std::exp2(settings.initial_power) : settings.fixed;
  }

  /// Returns whether a lower scale may yet cure the overflow.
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

  void succeeded() {
    if (!dynamic) return;
    const bool doubles = clean_steps > 0 && clean_steps % settings.window == 0;
    if (doubles) value *= 2;
    if (doubles || settings.consecutive_hysteresis) tolerated = settings.hysteresis;
    ++clean_steps;
  }

  LossScaleSettings settings;
  bool dynamic;
  double value = 1;
  int64_t tolerated;
  int64_t clean_steps = 0;
};

}  // namespace zeroshard
