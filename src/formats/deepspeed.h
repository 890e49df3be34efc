#pragma once

#include "formats/stored_tensor.h"

namespace zeroshard {

bool is_deepspeed_checkpoint(const fs::path& folder);

/// The fp32 master weights, frozen weights and buffers in one tag's folder of a DeepSpeed ZeRO
/// checkpoint, as its `zero_to_fp32.py` puts them together.
StoredTensors read_deepspeed_checkpoint(const fs::path& folder);

}  // namespace zeroshard
