// What `plan` knows of the mixtures of experts, which the command line cannot build.
#pragma once

#include "memory_model.h"

namespace zeroshard::cli {

/// Lists the parameters that a config of transformers describes. Nullopt if it has no experts. The
/// list is exact for Mixtral, Qwen's, DeepSeek-V3, gpt-oss and GLM-4, and close for their like.
std::optional<Census> census_of_experts(const models::ModelConfig& config,
                                        const SettingFlags& flags);

/// The expert-parallel degree at which a rank sends the fewest bytes in a micro-batch.
int recommend_expert_size(const Census& census, const Setting& setting);

}  // namespace zeroshard::cli
