#include "config/plan.h"

#include <cmath>

#include "base/fail.h"

namespace zeroshard {
namespace {

constexpr const char* kBatch = "train_batch_size";
constexpr const char* kMicroBatch = "train_micro_batch_size_per_gpu";
constexpr const char* kAccumulation = "gradient_accumulation_steps";

template <typename T>
void supply(Settings& settings, const char* key, std::optional<T>& field,
            const std::optional<T>& given, T least) {
  if (!given) return;
  if (!(*given >= least && static_cast<double>(*given) <= 0x1p30)) {
    fail("the value given for \"", key, "\" is ", *given, ". Give one from ", least, " to 2^30.");
  }
  if (field && *field != *given) {
    fail(settings.origin, ": \"", key, "\" is ", std::boolalpha, *field,
         ", but the program asks for ", *given,
         ". Set the key to \"auto\", or drop the option or flag.");
  }
  field = given;
  settings.lines.push_back(text(key, " = ", *given));
}

[[noreturn]] void unresolved(const Settings& settings, const char* key, const char* option,
                             const char* flag) {
  fail(settings.origin, ": \"", key, "\" is ",
       settings.automatic.contains(key) ? "\"auto\"" : "missing",
       " and nothing gives its value. Write a number there, set EngineOptions::automatic.", option,
       ", or pass ", flag, " to `zeroshard train`.");
}

void resolve_batch(Settings& s, int ranks) {
  if (!s.batch && !s.micro_batch) {
    for (const char* key : {kMicroBatch, kBatch}) {
      if (s.automatic.contains(key))
        unresolved(s, key, "micro_batch_size or batch_size", "--batch-size");
    }
    if (s.accumulation || s.automatic.contains(kAccumulation)) {
      unresolved(s, kMicroBatch, "micro_batch_size", "--micro-batch-size");
    }
    s.accumulation = 1;
    return;
  }
  const auto shown = [](const std::optional<int64_t>& size) {
    return size ? text(*size) : "unset";
  };
  const std::string given =
      text(kBatch, " (", shown(s.batch), ") must equal ", kMicroBatch, " (", shown(s.micro_batch),
           ") x ", kAccumulation, " (", shown(s.accumulation), ") x the data-parallel ranks (",
           ranks, ")");
  if (!s.accumulation)
    s.accumulation = s.batch && s.micro_batch ? *s.batch / *s.micro_batch / ranks : 1;
  if (!s.micro_batch) s.micro_batch = *s.batch / ranks / *s.accumulation;
  const double product = static_cast<double>(*s.micro_batch * *s.accumulation) * ranks;
  if (!s.batch) s.batch = static_cast<int64_t>(std::min(product, 0x1p52));
  if (static_cast<double>(*s.batch) != product) {
    fail(s.origin, ": ", given, ", in whole numbers. Change one of them.");
  }
}

void resolve_schedule(Settings& s, const AutoValues& given) {
  using Kind = ScheduleSettings::Kind;
  constexpr const char* kWarmup = "scheduler.params.warmup_num_steps";
  constexpr const char* kTotal = "scheduler.params.total_num_steps";
  ScheduleSettings& schedule = s.schedule;
  if (schedule.kind == Kind::kConstant && given.warmup_steps.value_or(0) > 0) {
    fail(s.origin,
         " has no \"scheduler\", so warm-up steps would do nothing. Add one, such as WarmupLR.");
  }
  supply<int64_t>(s, kWarmup, schedule.warmup_steps, given.warmup_steps, 0);
  if (!schedule.warmup_steps) schedule.warmup_steps = s.automatic.contains(kWarmup) ? 0 : 1000;
  // A run may stop before its schedule ends, so the config's length wins.
  if (!schedule.total_steps) supply<int64_t>(s, kTotal, schedule.total_steps, given.total_steps, 1);
  if (!schedule.total_steps && schedule.kind >= Kind::kWarmupDecay) {
    unresolved(s, kTotal, "total_steps", "--steps");
  }
  if (schedule.kind == Kind::kWarmupDecay && schedule.max_rates.empty() &&
      !s.automatic.contains("scheduler.params.warmup_max_lr")) {
    schedule.max_rates = {1e-3};
  }
}

void resolve_precision(Settings& s, std::optional<c10::ScalarType> given) {
  if (!given) return;
  if (given != c10::kFloat && given != c10::kBFloat16 && given != c10::kHalf) {
    fail("the precision ", *given, " is not supported. Use fp32, bf16 or fp16.");
  }
  supply(s, "fp16.enabled", s.fp16, std::optional(given == c10::kHalf), false);
  supply(s, "bf16.enabled", s.bf16, std::optional(given == c10::kBFloat16), false);
}

}  // namespace

Settings resolve(Settings settings, const AutoValues& given, int data_ranks) {
  constexpr const char* kRate = "optimizer.params.lr";
  supply<int64_t>(settings, kBatch, settings.batch, given.batch_size, 1);
  supply<int64_t>(settings, kMicroBatch, settings.micro_batch, given.micro_batch_size, 1);
  supply<int64_t>(settings, kAccumulation, settings.accumulation, given.accumulation_steps, 1);
  resolve_batch(settings, data_ranks);
  supply(settings, kRate, settings.optimizer.rate, given.learning_rate, 0.0);
  if (!settings.optimizer.rate && settings.automatic.contains(kRate)) {
    unresolved(settings, kRate, "learning_rate", "--lr");
  }
  settings.optimizer.rate = settings.optimizer.rate.value_or(1e-3);
  resolve_schedule(settings, given);
  resolve_precision(settings, given.precision);
  return settings;
}

}  // namespace zeroshard
