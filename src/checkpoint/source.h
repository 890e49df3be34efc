#pragma once

#include <zeroshard/weights.h>

#include "checkpoint/reader.h"

namespace zeroshard {

/// The stored weights that a path or a model's name refers to, in any format that `load_weights`
/// accepts.
struct WeightSource {
  static WeightSource open(const fs::path& given, const std::string& tag);
  /// Like `open`, but a folder's own weights count before any checkpoints that were saved into it.
  static WeightSource open_base(const fs::path& given);

  /// Empty unless the source is a zeroshard checkpoint with adapters or a base.
  const FineTuning& fine_tuning() const;

  fs::path path;
  StoredTensors tensors;
  /// Null unless the source is a zeroshard checkpoint, which is the only format with checksums.
  std::shared_ptr<CheckpointReader> checkpoint;
};

/// A parameter or buffer that a module needs to load. A tied parameter has several names.
struct Wanted {
  std::vector<std::string> names;
  Shape shape;
  bool is_buffer = false;
  /// A buffer matches a tensor of any shape if either of the two is resizable.
  bool resizable = false;
  /// If true, the tensor does not count as missing if the source lacks it.
  bool is_optional = false;
};

/// Returns the source's tensor for each element of `wanted`, or null if that tensor is missing or
/// has another shape. Records the differences in `report`. Throws if `options` does not allow one
/// of the differences, if no name matches at all, or if the source has different values for tied
/// names.
std::vector<const StoredTensor*> match_tensors(const WeightSource& source,
                                               const std::vector<Wanted>& wanted,
                                               const LoadWeightsOptions& options,
                                               LoadReport& report);

}  // namespace zeroshard
