#pragma once

#include "formats/writers.h"

namespace zeroshard {

/// The weights of a Hugging Face folder: safetensors or pytorch_model.bin, single or indexed.
StoredTensors read_model_folder(const fs::path& folder);

/// A `.safetensors` file, or else one that `torch.save` wrote.
StoredTensors read_weights_file(const fs::path& path);

/// Writes the weights, with an index if they take several files, and `config` if there is one.
void write_model_folder(const fs::path& folder, const StoredTensors& tensors,
                        std::string_view config, const TensorWriter& writer,
                        int64_t max_file_bytes);

/// `source` if it exists, or else the snapshot of the model of that name in the local cache.
fs::path locate_model(const fs::path& source);

}  // namespace zeroshard
