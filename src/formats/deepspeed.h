#pragma once

#include "base/json.h"
#include "formats/stored_tensor.h"

namespace zeroshard {

/// Returns true if `folder` directly contains DeepSpeed's model or optimizer state files.
bool is_deepspeed_checkpoint(const fs::path& folder);

/// Returns the fp32 master weights, frozen weights and buffers of a DeepSpeed checkpoint, assembled
/// as DeepSpeed's `zero_to_fp32.py` assembles them. `folder` is the folder of one tag.
StoredTensors read_deepspeed_checkpoint(const fs::path& folder);

/// What the program saved beside DeepSpeed's own state, such as Lightning's hyperparameters.
/// Entries that JSON cannot hold are left out, with a notice.
json::object read_deepspeed_client_state(const fs::path& folder);

}  // namespace zeroshard
