// The formats in which the largest models are published: FP8, MXFP4 and NVFP4. In all of them a
// value is a small floating-point code, times a scale that a block of values shares.
#pragma once

#include "base/json.h"
#include "formats/stored_tensor.h"

namespace zeroshard {

/// Replaces each weight's codes and scales with one fp32 tensor, which decodes any range as it is
/// read. `settings` is the model's `quantization_config`, and may be empty. Throws if a weight's
/// scales are missing or have the wrong shape.
StoredTensors decode_scaled_codes(const StoredTensors& tensors, const json::object& settings,
                                  const fs::path& folder);

}  // namespace zeroshard
