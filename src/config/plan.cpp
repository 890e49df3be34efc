#include "config/plan.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"

namespace zeroshard {
namespace {

constexpr const char* kBatch = "train_batch_size";
constexpr const char* kMicroBatch = "train_micro_batch_size_per_gpu";
constexpr const char* kAccumulation = "gradient_accumulation_steps";

/// Fills `field` with the value that the program gives, if any. The config may not give another.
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
       " and nothing gives its value. Write a number there, set the option automatic.", option,
       ", or pass ", flag, " to `zeroshard train`.");
}

/// Any two of the three batch sizes give the third, as in DeepSpeed.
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
  supply<int64_t>(s, kWarmup, s.warmup_steps, given.warmup_steps, 0);
  if (!s.warmup_steps) s.warmup_steps = s.automatic.contains(kWarmup) ? 0 : 1000;
  // A run may stop before its schedule ends, so the program's number of steps may differ from the
  // config's, and is used only if the config has none.
  if (!s.total_steps) supply<int64_t>(s, kTotal, s.total_steps, given.total_steps, 1);
  if (!s.total_steps && schedule.kind >= Kind::kWarmupDecay) {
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

void resolve_learning_rate(Settings& s, std::optional<double> given) {
  constexpr const char* kRate = "optimizer.params.lr";
  supply(s, kRate, s.learning_rate, given, 0.0);
  if (!s.learning_rate && s.automatic.contains(kRate))
    unresolved(s, kRate, "learning_rate", "--lr");
  if (s.optimizer.kind != OptimizerSettings::Kind::kMuon) return;
  const double adam = s.adam_rate.value_or(s.learning_rate.value_or(3e-4));
  const double muon = s.muon_rate.value_or(s.learning_rate.value_or(0.02));
  if (muon == 0 && adam > 0)
    fail(s.origin, ": Adam's rate follows Muon's, which is 0. Give muon_lr a value above 0.");
  s.optimizer.muon.adam_factor = muon > 0 ? adam / muon : 1;
  s.learning_rate = muon;
}

/// The default size of so many collectives. On a CPU, a collective should fit in the cache. On a
/// GPU, a collective takes a twentieth of the model, up to about one layer of Llama 8B. The result
/// is at most a quarter of the model, so that even a small model overlaps its communication with
/// computation, and never holds all its weights or gradients at once.
int64_t default_elements(int collectives, int64_t model_elements, bool on_cpu) {
  const int64_t one =
      on_cpu ? 2'000'000 : std::clamp<int64_t>(model_elements / 20, 25'000'000, 250'000'000);
  return std::min(collectives * one, model_elements / 4);
}

Tier tier(bool is_offloaded, bool is_on_disk) {
  if (is_on_disk) return Tier::kDisk;
  return is_offloaded ? Tier::kHost : Tier::kDevice;
}

}  // namespace

void check_expert_size(int expert_size, int ranks) {
  if (ranks % expert_size == 0) return;
  fail("\"expert_parallel.autoep_size\" is ", expert_size, ", which does not divide the ", ranks,
       " ranks among which the weights are sharded. Change one of them.");
}

void check_sequence_size(int sequence_size, int ranks) {
  if (ranks % sequence_size == 0) return;
  fail("\"sequence_parallel_size\" is ", sequence_size, ", which does not divide the ", ranks,
       " data-parallel ranks. Change one of them.");
}

TrainingPlan make_plan(Settings s, const AutoValues& given, int data_ranks) {
  supply<int64_t>(s, kBatch, s.batch, given.batch_size, 1);
  supply<int64_t>(s, kMicroBatch, s.micro_batch, given.micro_batch_size, 1);
  supply<int64_t>(s, kAccumulation, s.accumulation, given.accumulation_steps, 1);
  const int sequence_size = s.sequences.parallel_size.value_or(1);
  check_sequence_size(sequence_size, data_ranks);
  resolve_batch(s, data_ranks / sequence_size);
  resolve_learning_rate(s, given.learning_rate);
  resolve_schedule(s, given);
  resolve_precision(s, given.precision);
  const bool offloads_weights = s.offload_parameters == true;
  const int stage = s.stage.value_or(3);
  // A rank's experts are those that its shard is a part of, so stage 0 then shards as stage 1 does.
  const int expert_size = s.expert_size.value_or(1);
  const int shard_size = stage == 0 && expert_size == 1 ? 1 : s.shard_size.value_or(data_ranks);
  check_expert_size(expert_size, shard_size);
  return {.origin = s.origin,
          .lines = s.lines,
          .ignored = s.ignored,
          .stage = stage,
          .shard_size = shard_size,
          .expert_size = expert_size,
          .reduce_every_micro_batch = stage >= 2,
          .reshard_weights = stage == 3,
          .persistence_threshold = s.persistence_threshold,
          .persistence_limit = s.persistence_limit,
          .weight_tier = tier(offloads_weights, s.disk.weight_folder.has_value()),
          .optimizer_tier =
              tier(s.offload_optimizer || offloads_weights, s.disk.optimizer_folder.has_value()),
          .disk = s.disk,
          .communication = s.communication,
          .sequences = s.sequences,
          .compute_dtype = s.precision().value_or(c10::kFloat),
          .master_weights = s.master_weights,
          .quantize_frozen = s.quantize_frozen,
          .generation_bytes = s.generation_bytes,
          .buffer_dtype = s.buffer_dtype,
          // Only fp16 gradients need scaling, so any other precision has a fixed scale of 1.
          .loss_scale = s.fp16 == true ? s.loss_scale : LossScaleSettings{.fixed = 1},
          .micro_batch = s.micro_batch,
          .accumulation = s.accumulation.value_or(1),
          .clipping = s.clipping.value_or(1),
          .most_skips = s.most_skips,
          .optimizer = s.optimizer,
          .learning_rate = s.learning_rate.value_or(1e-3),
          .states_rate = s.learning_rate.has_value(),
          .schedule = s.schedule,
          .warmup_steps = s.warmup_steps.value_or(0),
          .total_steps = s.total_steps.value_or(0),
          .monitor = s.monitor};
}

c10::ScalarType TrainingPlan::master_dtype(c10::ScalarType parameter_dtype) const {
  const bool mixed = master_weights && c10::isReducedFloatingType(parameter_dtype);
  return mixed ? c10::kFloat : parameter_dtype;
}

bool TrainingPlan::keeps_whole(const Shape& shape, int64_t& kept_elements) const {
  // A longer vector is no norm or bias, but a flattened matrix.
  constexpr int64_t kLongestVector = int64_t{1} << 20;
  if (!reshard_weights) return true;
  // The shard of a single rank is the whole parameter, so keeping that costs nothing.
  if (shard_size == 1 && weight_tier == Tier::kDevice && persistence_threshold != 0) return true;
  const int64_t numel = element_count(shape);
  const bool is_small = persistence_threshold ? numel < *persistence_threshold
                                              : shape.size() < 2 && numel <= kLongestVector;
  return is_small && (kept_elements += numel) <= persistence_limit;
}

int64_t TrainingPlan::bucket_elements(int64_t model_elements, bool on_cpu) const {
  return communication.bucket_elements.value_or(default_elements(1, model_elements, on_cpu));
}

GatherLimits TrainingPlan::gather_limits(const ModelSizes& model, bool on_cpu) const {
  const std::optional<int64_t>& live = communication.live_elements;
  const std::optional<int64_t>& distance = communication.reuse_distance;
  // The window holds two collectives: one in use, and one on its way.
  int64_t usual_window = default_elements(2, model.total, on_cpu);
  if (weight_tier == Tier::kDisk) {
    const auto width = static_cast<int64_t>(c10::elementSize(compute_dtype));
    usual_window = std::min(disk.window_bytes / 2 / width, model.total / 4);
  }
  const int64_t window =
      communication.overlap ? communication.prefetch_elements.value_or(usual_window) : 0;
  // By default there is room for the window's last parameter and for a tied embedding. A reuse
  // distance limits the memory by itself.
  const int64_t usual_live = window == 0 ? 0 : window + model.largest_untied + model.largest_tied;
  GatherLimits limits{.live = live.value_or(distance ? INT64_MAX : usual_live),
                      .reuse_distance = distance.value_or(INT64_MAX),
                      .spans_micro_batches = live || distance};
  limits.window = std::min(window, limits.live);
  // A micro-batch uses each parameter once in forward and once in backward.
  limits.keeps_all = limits.spans_micro_batches && limits.live >= model.total &&
                     limits.reuse_distance >= 2 * model.total;
  return limits;
}

}  // namespace zeroshard
