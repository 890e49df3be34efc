#pragma once

#include <optional>

#include "formats/stored_tensor.h"

namespace zeroshard {

inline constexpr const char* kSafetensorsFile = "model.safetensors";
inline constexpr const char* kSafetensorsIndex = "model.safetensors.index.json";

/// Whether a file's name says that it is for `torch.load`.
bool names_torch_file(const fs::path& file);

/// The name that all files of one set of weights share. For "model.ema-00001-of-00002.safetensors"
/// and for its index, "model.safetensors.index.ema.json", that is "model.ema.safetensors".
std::string weights_family(const std::string& file);

/// The file that transformers would open first in `folder`, if there is one. It holds the weights
/// or their index, in safetensors or pytorch_model.bin format.
std::optional<fs::path> find_weights(const fs::path& folder);
/// Returns the weights in a Hugging Face folder.
StoredTensors read_model_folder(const fs::path& folder);

/// Returns the tensors in one file, or in all the files of a `.json` index. A file with any other
/// extension than `.safetensors` is read as the output of `torch.save`.
StoredTensors read_weights_file(const fs::path& path);

}  // namespace zeroshard
