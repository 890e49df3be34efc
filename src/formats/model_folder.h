#pragma once

#include "formats/model_files.h"
#include "formats/writers.h"

namespace zeroshard {

/// What a Hugging Face folder is to hold.
struct ModelFolder {
  StoredTensors tensors;
  std::string config;  // The text of config.json. If empty, no config is written.
  std::vector<Companion> companions;
  /// True if the tensors are read from the folder itself, whose files then all belong to this
  /// model.
  bool is_in_place = false;
};

/// Writes the tensors as safetensors files, with an index if there are several files. These replace
/// the folder's earlier safetensors files and config. Other files of an earlier model are moved
/// into a hidden folder, with a notice.
void write_model_folder(const fs::path& folder, const ModelFolder& model,
                        const TensorWriter& writer, int64_t max_file_bytes);

}  // namespace zeroshard
