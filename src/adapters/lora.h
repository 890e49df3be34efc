#pragma once

#include <zeroshard/lora.h>

#include "model/model_view.h"

namespace zeroshard {

// What the public functions of the same names do, for any model.
ZEROSHARD_API void add_lora(const ModelView& model, const LoraOptions& options);
ZEROSHARD_API void load_lora(const ModelView& model, const std::filesystem::path& folder);

}  // namespace zeroshard
