#pragma once

#include "formats/writers.h"

namespace zeroshard {

/// Returns the weights in a Hugging Face folder. They may be in safetensors or pytorch_model.bin
/// format, and in one file or in several files with an index.
StoredTensors read_model_folder(const fs::path& folder);

/// Returns the tensors in one file. A file whose extension is not `.safetensors` is read as the
/// output of `torch.save`.
StoredTensors read_weights_file(const fs::path& path);

/// Writes the tensors as safetensors files, with an index if there are several files. Also writes
/// `config` as config.json, unless `config` is empty.
void write_model_folder(const fs::path& folder, const StoredTensors& tensors,
                        std::string_view config, const TensorWriter& writer,
                        int64_t max_file_bytes);

/// Returns `source` if that path exists. Otherwise treats `source` as a model's name and returns
/// the model's snapshot folder in the local Hugging Face cache, or throws if the cache lacks it.
fs::path locate_model(const fs::path& source);

}  // namespace zeroshard
