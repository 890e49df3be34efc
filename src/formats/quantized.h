#pragma once

#include "base/json.h"
#include "formats/stored_tensor.h"

namespace zeroshard {

/// Whether zeroshard decodes the format that a model's config names in `quantization_config`. If
/// so, removes that section, which does not describe the decoded weights.
bool drop_decoded_format(json::object& config);

/// Returns the tensors of `folder` with their true values. Decodes bitsandbytes' formats, FP8,
/// MXFP4 and NVFP4, and throws if any tensor holds codes of another format.
StoredTensors decode_weights(StoredTensors tensors, const fs::path& folder);

}  // namespace zeroshard
