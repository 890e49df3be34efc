#include "optim/schedule.h"

#include <cmath>
#include <numbers>

namespace zeroshard {

double scheduled_rate(const TrainingPlan& plan, int64_t updates, size_t group, double base) {
  using Kind = ScheduleSettings::Kind;
  const ScheduleSettings& schedule = plan.schedule;
  if (schedule.kind == Kind::kConstant) return base;
  // DeepSpeed's counter starts at -1, so its first two updates both use the lowest rate.
  const auto i = static_cast<double>(updates - 1);
  const auto warmup = static_cast<double>(std::max<int64_t>(2, plan.warmup_steps));
  const auto total = static_cast<double>(plan.total_steps);
  const double decay_length = std::max(1.0, total - warmup);
  double progress = 1;
  if (i < warmup) {
    progress = i < 0 ? 0 : schedule.linear_warmup ? i / warmup : std::log(i + 1) / std::log(warmup);
  }

  if (schedule.kind == Kind::kWarmupCosine) {
    if (i < 0) return 0;
    if (i < warmup) return base * std::lerp(schedule.warmup_min_ratio, 1.0, progress);
    const double angle = std::numbers::pi * std::min(1.0, (i - warmup + 1) / decay_length);
    return base * std::lerp(schedule.cosine_min_ratio, 1.0, (1 + std::cos(angle)) / 2);
  }
  if (schedule.kind == Kind::kWarmupDecay && i >= warmup) {
    progress = std::max(0.0, (total - i) / decay_length);
  }
  const auto pick = [&](const std::vector<double>& rates, double fallback) {
    return rates.empty() ? fallback : rates[rates.size() == 1 ? 0 : group];
  };
  return std::lerp(pick(schedule.min_rates, 0), pick(schedule.max_rates, base), progress);
}

}  // namespace zeroshard
