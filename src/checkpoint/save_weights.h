#pragma once

#include <zeroshard/weights.h>

#include "model/model_view.h"

namespace zeroshard {

/// What the public `save_weights` does, for any model.
ZEROSHARD_API void save_weights(const ModelView& model, const std::filesystem::path& output,
                                const std::string& model_config, const ConsolidateOptions& options);

}  // namespace zeroshard
