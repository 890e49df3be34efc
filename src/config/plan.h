#pragma once

#include <zeroshard/config.h>

#include "base/ranges.h"
#include "config/settings.h"

namespace zeroshard {

/// Where a part of the training state is kept between its uses.
enum class Tier : uint8_t { kDevice, kHost, kDisk };

/// The sizes of a model on which the defaults for communication depend, in elements.
struct ModelSizes {
  int64_t total = 0;
  int64_t largest_untied = 0;
  int64_t largest_tied = 0;  // A tied parameter has several names.
};

/// How many elements of gathered weights a rank holds at stage 3, beside those in use.
struct GatherLimits {
  /// So many elements are gathered ahead of their use, and at most one more parameter.
  int64_t window = 0;
  /// The most elements that are gathered ahead or kept for another use, together.
  int64_t live = 0;
  /// A parameter is kept only if at most so many elements are used before its next use.
  int64_t reuse_distance = 0;
  /// Whether a parameter may be kept for the next micro-batch.
  bool spans_micro_batches = false;
  /// Whether the limits leave room to keep every parameter until the update.
  bool keeps_all = false;
};

/// How an engine will train. `make_plan` has applied every default, and has worked out what the
/// ZeRO stage means, so code that reads a plan does neither. The engine and `zeroshard plan` both
/// read it.
struct TrainingPlan {
  /// The dtype of the master weights, gradient sums and moments of a parameter with this dtype.
  c10::ScalarType master_dtype(c10::ScalarType parameter_dtype) const;
  /// Whether the optimizer runs on the host, with its state in host memory or on disk.
  bool offloads_optimizer() const { return optimizer_tier != Tier::kDevice; }
  /// Whether the optimizer updates a master copy of a shard that is kept in `tier`, and not the
  /// shard itself.
  bool needs_master(c10::ScalarType parameter_dtype, Tier tier) const {
    return master_dtype(parameter_dtype) != parameter_dtype || optimizer_tier != tier;
  }
  /// Whether a parameter is persistent, and so stays whole on the device. Ask for the parameters in
  /// the model's order, with one `kept_elements` that starts at 0.
  bool keeps_whole(const Shape& shape, int64_t& kept_elements) const;
  /// How many gradient elements share one reduction, for a model that trains `model_elements`.
  int64_t bucket_elements(int64_t model_elements, bool on_cpu) const;
  GatherLimits gather_limits(const ModelSizes& model, bool on_cpu) const;

  // Where the config came from.
  std::string origin;
  std::vector<std::string> lines;    // Each key that takes effect, with its value.
  std::vector<std::string> ignored;  // The keys that have no effect.
  int stage = 0;                     // Only for the record in a checkpoint.

  // Placement. These members are all that a stage means.
  /// The number of ranks among which each parameter's optimizer state is sharded. 1 at stage 0.
  int shard_size = 1;
  /// The number of parts into which each stack of experts is divided. It divides `shard_size`.
  int expert_size = 1;
  /// Whether gradients are reduced to shards after every backward pass, as at stages 2 and 3.
  /// Otherwise each rank adds up full gradients, and reduces them once for each update.
  bool reduce_every_micro_batch = false;
  /// Whether weights are freed after each use, as at stage 3. Otherwise they are all persistent.
  bool reshard_weights = false;
  /// Even if weights are resharded, small parameters are persistent, as long as their total is
  /// within the limit. Those are the ones below the threshold or, without one, the vectors.
  std::optional<int64_t> persistence_threshold;
  int64_t persistence_limit = 0;
  Tier weight_tier = Tier::kDevice;
  Tier optimizer_tier = Tier::kDevice;  // The gradient shards are kept with the optimizer state.
  DiskSettings disk;
  CommunicationSettings communication;
  SequenceSettings sequences;

  // Precision.
  c10::ScalarType compute_dtype = c10::kFloat;
  bool master_weights = true;
  std::optional<Quantization> quantize_frozen;  // If empty, the model's scope decides.
  std::optional<int64_t> generation_bytes;      // The same.
  std::optional<c10::ScalarType> buffer_dtype;  // If empty, each buffer keeps its own dtype.
  LossScaleSettings loss_scale;

  // Updates.
  std::optional<int64_t> micro_batch;  // Empty if the program alone knows its batch size.
  int64_t accumulation = 1;
  double clipping = 0;
  int64_t most_skips = 0;
  OptimizerSettings optimizer;
  double learning_rate = 0;
  bool states_rate = false;  // If false, `learning_rate` is the default.
  ScheduleSettings schedule;
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;  // 0 if the schedule has no end.

  MonitorSettings monitor;
};

/// Throws unless the expert-parallel degree divides the `ranks` among which a weight is sharded.
void check_expert_size(int expert_size, int ranks);

/// Throws unless the sequence-parallel degree divides the `ranks` that hold the same slices.
void check_sequence_size(int sequence_size, int ranks);

/// Resolves a config for `data_ranks` data-parallel and sequence-parallel ranks. `given` supplies
/// the values that the config leaves out or sets to "auto". Throws if a value is missing, or
/// contradicts another. Settings that name no stage get stage 3.
TrainingPlan make_plan(Settings settings, const AutoValues& given, int data_ranks);

}  // namespace zeroshard
