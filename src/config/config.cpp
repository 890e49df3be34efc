#include <zeroshard/config.h>

#include "base/fail.h"
#include "base/file.h"
#include "config/reader.h"

namespace zeroshard {
namespace {

template <typename T, typename U>
void assign(T& field, const std::optional<U>& value) {
  if (value) field = static_cast<T>(*value);
}

std::optional<c10::ScalarType> read_dtype(ConfigReader& in, const std::string& key) {
  const auto name =
      in.choice(key, {"fp32", "bf16", "fp16", "bfp16", "float32", "bfloat16", "float16"});
  if (!name) return std::nullopt;
  if (name->ends_with("32")) return c10::kFloat;
  return name->starts_with('b') ? c10::kBFloat16 : c10::kHalf;
}

/// Returns "none", "cpu" or "nvme", or nullopt if the config does not say.
std::optional<std::string_view> read_offload(ConfigReader& in, const std::string& section,
                                             const std::string& older) {
  const auto device = in.choice(section + ".device", {"none", "cpu", "nvme"});
  const auto flag = in.flag(older);
  if (device && flag == true && device == "none") {
    in.refuse(older, text("contradicts \"", section, ".device\". Remove one."));
  }
  if (device || !flag) return device;
  return *flag ? "cpu" : "none";
}

/// If both parts of the state are on disk, one `nvme_path` serves for both.
void read_disk(ConfigReader& in, bool has_weights, bool has_optimizer, DiskSettings& out) {
  assign(out.window_bytes,
         in.integer("zeroshard.nvme_window_bytes", int64_t{64} << 10, int64_t{1} << 40));
  const auto read_folder = [&](const char* part, bool is_used) {
    const std::string key = text("zero_optimization.offload_", part, ".nvme_path");
    if (!is_used) in.ignore(key);
    return in.string(key).value_or("");
  };
  const std::string for_weights = read_folder("param", has_weights);
  const std::string for_optimizer = read_folder("optimizer", has_optimizer);
  if ((has_weights || has_optimizer) && for_weights.empty() && for_optimizer.empty()) {
    in.refuse(
        text("zero_optimization.offload_", has_weights ? "param" : "optimizer", ".device"),
        R"(is "nvme", which needs an "nvme_path" beside it. Name a folder on a fast local disk, or offload to "cpu".)");
  }
  if (has_weights) out.weight_folder = for_weights.empty() ? for_optimizer : for_weights;
  if (has_optimizer) out.optimizer_folder = for_optimizer.empty() ? for_weights : for_optimizer;
}

void read_zero(ConfigReader& in, Settings& out) {
  const std::string zero = "zero_optimization.";
  const auto stage = in.integer(zero + "stage", 0, 3);
  // DeepSpeed uses -1 to mean that no shard size is set.
  if (const auto size = in.integer(zero + "mics_shard_size", -1, 1 << 20); size > 0) {
    out.shard_size = static_cast<int>(*size);
  }
  const auto optimizer = read_offload(in, zero + "offload_optimizer", zero + "cpu_offload");
  const auto weights = read_offload(in, zero + "offload_param", zero + "cpu_offload_param");
  if (weights) out.offload_parameters = weights != "none";
  read_disk(in, weights == "nvme", optimizer == "nvme", out.disk);
  // The ranks compare these lines, and each rank may have a disk of its own.
  std::erase_if(out.lines, [](const std::string& line) {
    return line.find(".nvme_path = ") != std::string::npos;
  });
  if (stage) out.set_stage(static_cast<int>(*stage));
  out.offload_optimizer = optimizer.value_or("none") != "none";
  assign(out.communication.overlap, in.flag(zero + "overlap_comm"));
  out.communication.bucket_elements = in.integer(zero + "reduce_bucket_size", 0);
  out.communication.prefetch_elements = in.integer(zero + "stage3_prefetch_bucket_size", 0);
  out.communication.live_elements = in.integer(zero + "stage3_max_live_parameters", 0);
  out.communication.reuse_distance = in.integer(zero + "stage3_max_reuse_distance", 0);
  out.persistence_threshold = in.integer(zero + "stage3_param_persistence_threshold", 0);
  assign(out.persistence_limit, in.integer(zero + "stage3_model_persistence_threshold", 0));
}

void read_experts(ConfigReader& in, Settings& out) {
  // The reader has dropped a section that is off.
  const auto enabled = in.flag("expert_parallel.enabled");
  const auto degree = in.integer("expert_parallel.autoep_size", 1, 1 << 16);
  if (enabled) out.expert_size = static_cast<int>(degree.value_or(1));
}

void read_sequences(ConfigReader& in, SequenceSettings& out) {
  if (const auto degree = in.integer("sequence_parallel_size", 1, 1 << 16))
    out.parallel_size = static_cast<int>(*degree);
  out.tiled_loss = in.flag("zeroshard.tiled_loss");
  out.tiled_mlp = in.flag("zeroshard.tiled_mlp");
  out.offload_activations = in.flag("zeroshard.offload_activations");
}

void read_precision(ConfigReader& in, Settings& out) {
  out.fp16 = in.flag("fp16.enabled");
  out.bf16 = in.flag("bf16.enabled");
  if (out.fp16 == true && out.bf16 == true) {
    in.refuse("bf16.enabled", "and \"fp16.enabled\" are both true. Choose one.");
  }
  LossScaleSettings& scale = out.loss_scale;
  assign(scale.fixed, in.number("fp16.loss_scale", 0));
  assign(scale.initial_power, in.integer("fp16.initial_scale_power", 0, 126));
  assign(scale.window, in.integer("fp16.loss_scale_window", 1));
  assign(scale.hysteresis, in.integer("fp16.hysteresis", 0));
  assign(scale.consecutive_hysteresis, in.flag("fp16.consecutive_hysteresis"));
  assign(scale.minimum, in.number("fp16.min_loss_scale", 0));
  out.communication.reduce_dtype = read_dtype(in, "communication_data_type");
  if (read_dtype(in, "data_types.grad_accum_dtype").value_or(c10::kFloat) != c10::kFloat) {
    in.refuse(
        "data_types.grad_accum_dtype",
        "must be fp32. For 16-bit gradients and state, set \"zeroshard.master_weights\" to false.");
  }
  assign(out.master_weights, in.flag("zeroshard.master_weights"));
  if (const auto name = in.choice("zeroshard.quantize_frozen", {"none", "nf4", "int8", "stored"})) {
    out.quantize_frozen = name == "nf4"      ? Quantization::kNf4
                          : name == "int8"   ? Quantization::kInt8
                          : name == "stored" ? Quantization::kStored
                                             : Quantization::kNone;
  }
  out.generation_bytes = in.integer("zeroshard.generation_bytes", 0);
  out.buffer_dtype = read_dtype(in, "zeroshard.buffer_dtype");
  assign(out.most_skips, in.integer("zeroshard.max_skipped_steps", 1));
}

void read_muon(ConfigReader& in, Settings& settings) {
  OptimizerSettings& out = settings.optimizer;
  const std::string params = "optimizer.params.";
  out.kind = OptimizerSettings::Kind::kMuon;
  out.momentum = in.number(params + "momentum", 0, 1).value_or(0.95);
  out.nesterov = true;
  out.betas = {0.9, 0.95};
  out.epsilon = 1e-10;
  settings.muon_rate = in.number(params + "muon_lr", 0);
  settings.adam_rate = in.number(params + "adam_lr", 0);
  // Both compute the same iteration, and differ only in their rounding.
  in.choice(params + "ns_method", {"gram", "standard"});
}

void read_optimizer(ConfigReader& in, Settings& settings) {
  OptimizerSettings& out = settings.optimizer;
  const std::string params = "optimizer.params.";
  const auto type = in.choice("optimizer.type", {"Adam", "AdamW", "AdamW8bit", "SGD", "Muon"});
  settings.learning_rate = in.number(params + "lr", 0);
  const auto decay = in.number(params + "weight_decay", 0);
  assign(out.weight_decay, decay);
  out.states_decay = decay.has_value();
  if (type == "SGD") {
    out.kind = OptimizerSettings::Kind::kSgd;
    out.decoupled_decay = false;
    assign(out.momentum, in.number(params + "momentum", 0));
    assign(out.dampening, in.number(params + "dampening", 0, 1));
    assign(out.nesterov, in.flag(params + "nesterov"));
    if (out.nesterov && (out.momentum == 0 || out.dampening != 0)) {
      in.refuse(params + "nesterov", "needs a momentum above 0 and no dampening.");
    }
    return;
  }
  if (type == "Muon") read_muon(in, settings);
  out.has_8bit_moments = type == "AdamW8bit";
  out.decoupled_decay =
      in.flag(params + "adam_w_mode").value_or(true) || type == "AdamW" || out.has_8bit_moments;
  // In DeepSpeed, `torch_adam` selects PyTorch's optimizer classes, so use the default weight decay
  // of PyTorch's AdamW.
  if (in.flag(params + "torch_adam") == true && out.decoupled_decay && !decay)
    out.weight_decay = 0.01;
  assign(out.epsilon, in.number(params + "eps", 0));
  assign(out.bias_correction, in.flag(params + "bias_correction"));
  const auto betas = in.numbers(params + "betas", 0, 1);
  if (betas.empty()) return;
  if (betas.size() != 2 || betas[0] == 1 || betas[1] == 1) {
    in.refuse(params + "betas", "must be two numbers below 1, such as [0.9, 0.999].");
  }
  out.betas = {betas[0], betas[1]};
}

void read_schedule(ConfigReader& in, Settings& settings) {
  using Kind = ScheduleSettings::Kind;
  ScheduleSettings& out = settings.schedule;
  const std::string params = "scheduler.params.";
  const bool has_params = in.has_section("scheduler.params");
  const auto type = in.choice("scheduler.type", {"WarmupLR", "WarmupDecayLR", "WarmupCosineLR"});
  if (!type && has_params) in.refuse("scheduler.type", "is missing. Name one, such as WarmupLR.");
  out.linear_warmup = in.choice(params + "warmup_type", {"log", "linear"}) == "linear";
  settings.warmup_steps = in.integer(params + "warmup_num_steps", 0);
  if (!type) return;
  if (type != "WarmupLR") settings.total_steps = in.integer(params + "total_num_steps", 1);
  if (type == "WarmupCosineLR") {
    out.kind = Kind::kWarmupCosine;
    assign(out.warmup_min_ratio, in.number(params + "warmup_min_ratio", 0, 1));
    assign(out.cosine_min_ratio, in.number(params + "cos_min_ratio", 0, 1));
  } else {
    out.kind = type == "WarmupLR" ? Kind::kWarmup : Kind::kWarmupDecay;
    out.min_rates = in.numbers(params + "warmup_min_lr", 0);
    out.max_rates = in.numbers(params + "warmup_max_lr", 0);
  }
}

void read_monitoring(ConfigReader& in, Settings& out) {
  assign(out.monitor.wall_clock_breakdown, in.flag("wall_clock_breakdown"));
  assign(out.monitor.steps_per_print, in.integer("steps_per_print", 1));
  const std::string folder = in.string("tensorboard.output_path").value_or("");
  const std::string job = in.string("tensorboard.job_name").value_or("DeepSpeedJobName");
  if (in.flag("tensorboard.enabled") != true) return;
  if (!job.empty()) check_file_name(job, text(out.origin, ": \"tensorboard.job_name\""));
  out.monitor.tensorboard_folder = fs::path(folder.empty() ? "runs" : folder) / job;
}

std::shared_ptr<const Settings> read_settings(const json::object& root, std::string origin) {
  constexpr int64_t kLargestBatch = int64_t{1} << 30;
  const auto settings = std::make_shared<Settings>();
  settings->origin = std::move(origin);
  ConfigReader in(root, *settings);
  settings->batch = in.integer("train_batch_size", 1, kLargestBatch);
  settings->micro_batch = in.integer("train_micro_batch_size_per_gpu", 1, kLargestBatch);
  settings->accumulation = in.integer("gradient_accumulation_steps", 1, kLargestBatch);
  settings->clipping = in.number("gradient_clipping", 0);
  read_zero(in, *settings);
  read_experts(in, *settings);
  read_sequences(in, settings->sequences);
  read_precision(in, *settings);
  read_optimizer(in, *settings);
  read_schedule(in, *settings);
  read_monitoring(in, *settings);
  in.finish();
  return settings;
}

}  // namespace

Config::Config() : Config(from_json(R"({"zero_optimization": {"stage": 3}})")) {}

Config Config::from_file(const std::filesystem::path& path) {
  return Config(read_settings(read_relaxed_json(path), path.string()));
}

Config Config::from_json(std::string_view text) {
  constexpr const char* kOrigin = "the config";
  return Config(read_settings(parse_relaxed_json(text, kOrigin), kOrigin));
}

}  // namespace zeroshard
