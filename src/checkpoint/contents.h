#pragma once

#include "checkpoint/manifest.h"
#include "model/buffers.h"
#include "model/model_parameter.h"

namespace zeroshard {

/// One tensor of a checkpoint, as this rank holds it.
struct CheckpointEntry {
  std::vector<std::string> names;  // A tied weight has several.
  Manifest::Role role = Manifest::Role::kParameter;
  /// With a layout, `values` is a vector over this rank's range. Without one, `values` is the whole
  /// tensor, and rank 0's copy is saved.
  LocalVector values;
  std::optional<ShardLayout> layout;
  std::optional<BufferShape> buffer_shape;  // For a buffer, whose shape may differ between ranks.
  /// Set if another rank's copy than rank 0's may be saved. The others give a meta tensor.
  std::optional<int> writer;
};

/// A plain description of what to save. All ranks must list the same entries in the same order.
struct CheckpointContents {
  /// Collective over `ranks`. Adds the extra state, and the weights except those of a base. For a
  /// parameter that an engine trains, these are the master weights.
  void add_model(const ModelView& model, const std::vector<ModelParameter>& parameters,
                 Group& ranks);
  void add_buffers(const NamedTensors& buffers, const std::vector<BufferShape>& shapes);
  /// Adds the optimizer's vectors over this rank's range of the parameter, and its scalars.
  void add_optimizer_state(const ModelParameter& parameter, const NamedVectors& state);
  /// Collective. Adds optimizer state that only this rank holds, under its full names.
  void add_own_optimizer_state(const NamedTensors& own, Group& ranks);

  std::vector<CheckpointEntry> entries;
  /// Tensors that differ between ranks, such as the random state. Each rank saves its own, and gets
  /// them back only when the job resumes with the same number of ranks.
  NamedTensors rank_state;
  bool has_extra_state = false;
  /// Null, or a function with which rank 0 makes the Record. It may write into `scratch`.
  std::function<NamedTensors(const fs::path& scratch)> record;
  FineTuning fine_tuning;
  json::object training;  // Becomes the manifest's "training" object.
  int64_t steps = 0;      // For the default tag, "step-N".
};

/// What the names of a parameter's optimizer state start with. PyTorch's distributed checkpoints
/// use the same names.
inline std::string optimizer_prefix(const std::string& parameter) {
  return "optim.state." + parameter + ".";
}

}  // namespace zeroshard
