#pragma once

#include "base/json.h"
#include "formats/stored_tensor.h"

namespace zeroshard {

/// The method that a model's config names in `quantization_config`, or "" if it has none.
std::string quantization_method(const json::object& config);

/// Returns the tensors of `folder` with their true values. Decodes those that bitsandbytes has
/// quantized, and throws if any are codes of another format.
StoredTensors decode_weights(StoredTensors tensors, const fs::path& folder);

}  // namespace zeroshard
