#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <c10/core/ScalarType.h>

namespace zeroshard {

/// The number format in which frozen weights are kept. kStored is that of their files, if those
/// hold FP8 or FP4 codes.
enum class Quantization : uint8_t { kNone, kNf4, kInt8, kStored };

/// Where offloaded state is kept on disk.
struct DiskSettings {
  // A folder is set only if that part of the state is on disk.
  std::optional<std::filesystem::path> weight_folder;
  std::optional<std::filesystem::path> optimizer_folder;
  /// The memory for reading ahead and writing behind.
  int64_t window_bytes = int64_t{256} << 20;
};

struct MuonSettings {
  /// How the step grows with a matrix's shape. These are the values of PyTorch's `adjust_lr_fn`.
  enum class Scale : uint8_t { kOriginal, kMatchAdam, kSpectral };

  Scale scale = Scale::kOriginal;
  std::array<double, 3> coefficients{3.4445, -4.775, 2.0315};
  int64_t iterations = 5;
  double least_norm = 1e-7;
  /// If false, Adam trains the vectors, the embeddings and the head, at `adam_factor` times the
  /// rate.
  bool takes_all = false;
  double adam_factor = 1;
};

struct OptimizerSettings {
  enum class Kind : uint8_t { kAdam, kSgd, kMuon };

  Kind kind = Kind::kAdam;
  double weight_decay = 0;
  bool states_decay = false;  // If false, `weight_decay` is a default.
  bool decoupled_decay = true;
  std::array<double, 2> betas{0.9, 0.999};
  double epsilon = 1e-8;
  bool bias_correction = true;
  bool has_8bit_moments = false;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  MuonSettings muon;
};

struct ScheduleSettings {
  enum class Kind : uint8_t { kConstant, kWarmup, kWarmupDecay, kWarmupCosine };

  Kind kind = Kind::kConstant;
  bool linear_warmup = false;
  // Each list has one rate for all parameter groups, or one for each group. If `max_rates` is
  // empty, the warm-up ends at each group's own rate.
  std::vector<double> min_rates;
  std::vector<double> max_rates;
  double warmup_min_ratio = 0;
  double cosine_min_ratio = 1e-4;
};

struct LossScaleSettings {
  double fixed = 0;  // If zero, the scale is dynamic.
  int64_t initial_power = 16;
  int64_t window = 1000;
  int64_t hysteresis = 2;
  bool consecutive_hysteresis = false;
  double minimum = 1;
};

struct CommunicationSettings {
  bool overlap = true;
  // If these are empty, they depend on the model's size and device.
  std::optional<int64_t> bucket_elements;
  std::optional<int64_t> prefetch_elements;
  std::optional<int64_t> live_elements;
  std::optional<int64_t> reuse_distance;
  std::optional<c10::ScalarType> reduce_dtype;
};

/// The switches for long sequences. One that is empty is left to the enclosing or the model's
/// scope.
struct SequenceSettings {
  std::optional<int> parallel_size;
  std::optional<bool> tiled_loss;
  std::optional<bool> tiled_mlp;
  std::optional<bool> offload_activations;
};

struct MonitorSettings {
  std::optional<std::filesystem::path> tensorboard_folder;
  bool wall_clock_breakdown = false;
  int64_t steps_per_print = 100;
};

/// What a config says. A value that the config leaves out, or gives as "auto", is empty or has its
/// default. An engine does not read settings: it reads the TrainingPlan that is made from them.
struct Settings {
  std::string origin;                // The file's name, for messages.
  std::vector<std::string> lines;    // Each key that takes effect, with its value.
  std::set<std::string> automatic;   // The keys whose value is "auto".
  std::vector<std::string> ignored;  // The keys that have no effect.

  std::optional<int> stage;       // If empty, the model decides.
  std::optional<int> shard_size;  // Empty means all data-parallel ranks.
  std::optional<int>
      expert_size;  // The expert-parallel degree. If empty, the model's scope decides.
  std::optional<bool> offload_parameters;
  bool offload_optimizer = false;
  DiskSettings disk;
  SequenceSettings sequences;
  CommunicationSettings communication;
  std::optional<int64_t> persistence_threshold;
  int64_t persistence_limit = INT64_MAX;

  std::optional<bool> fp16;
  std::optional<bool> bf16;
  bool master_weights = true;
  std::optional<Quantization> quantize_frozen;
  std::optional<int64_t> generation_bytes;
  std::optional<c10::ScalarType> buffer_dtype;
  LossScaleSettings loss_scale;
  int64_t most_skips = 10;

  std::optional<int64_t> batch;
  std::optional<int64_t> micro_batch;
  std::optional<int64_t> accumulation;
  std::optional<double> clipping;
  OptimizerSettings optimizer;
  std::optional<double> learning_rate;
  // With Muon, these replace `learning_rate` for the matrices and for the other parameters.
  std::optional<double> muon_rate;
  std::optional<double> adam_rate;
  ScheduleSettings schedule;
  std::optional<int64_t> warmup_steps;
  std::optional<int64_t> total_steps;

  MonitorSettings monitor;

  /// Below stage 3 the full weights stay on the device, so their offload is ignored, as in
  /// DeepSpeed.
  void set_stage(int chosen) {
    stage = chosen;
    if (chosen == 3 || offload_parameters != true) return;
    offload_parameters = false;
    disk.weight_folder.reset();
    ignored.emplace_back("zero_optimization.offload_param");
  }

  /// The compute dtype, or nullopt if the config does not mention it or leaves it to "auto".
  std::optional<c10::ScalarType> precision() const {
    if (fp16 == true) return c10::kHalf;
    if (bf16 == true) return c10::kBFloat16;
    const bool open = automatic.contains("fp16.enabled") || automatic.contains("bf16.enabled");
    return (fp16 || bf16) && !open ? std::optional(c10::kFloat) : std::nullopt;
  }
};

}  // namespace zeroshard
