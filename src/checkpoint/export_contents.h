#pragma once

#include "checkpoint/export.h"

namespace zeroshard {

/// Decides which tensors and files an export has. For an output that `is_file`, only the tensors
/// count. `scratch` is for the model's library.
ModelFolder export_contents(const Exported& model, bool is_file, const ConsolidateOptions& options,
                            const fs::path& scratch);

/// The folder or file from which training started, or an empty path if that is not known.
fs::path base_of(const Exported& model, const ConsolidateOptions& options);

}  // namespace zeroshard
