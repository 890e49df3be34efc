#pragma once

#include "formats/stored_tensor.h"

namespace zeroshard {

inline constexpr const char* kSafetensorsFile = "model.safetensors";
inline constexpr const char* kSafetensorsIndex = "model.safetensors.index.json";

/// Whether a file of a Hugging Face folder holds weights, or their index, in one of the two
/// formats.
bool is_safetensors_weights(const fs::path& file);
bool is_pickled_weights(const fs::path& file);
/// The files that `read_model_folder` may read.
std::vector<fs::path> weight_files_in(const fs::path& folder);

/// Returns the weights in a Hugging Face folder. They may be in safetensors or pytorch_model.bin
/// format, and in one file or in several files with an index.
StoredTensors read_model_folder(const fs::path& folder);

/// Returns the tensors in one file. A file whose extension is not `.safetensors` is read as the
/// output of `torch.save`.
StoredTensors read_weights_file(const fs::path& path);

}  // namespace zeroshard
