#pragma once

#include <zeroshard/weights.h>

#include "checkpoint/reader.h"

namespace zeroshard {

/// The weights behind any path or name that a user may give.
struct WeightSource {
  static WeightSource open(const fs::path& given, const std::string& tag);

  fs::path path;
  StoredTensors tensors;
  std::shared_ptr<CheckpointReader>
      checkpoint;  // If it is one of ours, which alone have checksums.
};

/// A tensor of a module, under all its names.
struct Wanted {
  std::vector<std::string> names;
  Shape shape;
};

/// Finds each wanted tensor in the source, or null. Throws on what the options do not allow.
std::vector<const StoredTensor*> match_tensors(const WeightSource& source,
                                               const std::vector<Wanted>& wanted,
                                               const LoadWeightsOptions& options,
                                               LoadReport& report);

}  // namespace zeroshard
