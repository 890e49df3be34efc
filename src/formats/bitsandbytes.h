#pragma once

#include "formats/stored_tensor.h"

namespace zeroshard {

/// Replaces each weight that bitsandbytes has quantized, together with its scales, by an fp32
/// tensor that decodes any range as it is read. `folder` holds the tensors' files and config.json.
StoredTensors decode_bitsandbytes(StoredTensors tensors, const fs::path& folder);

}  // namespace zeroshard
