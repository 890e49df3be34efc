#pragma once

#include "formats/derived_tensor.h"
#include "formats/model_files.h"

namespace zeroshard {

inline constexpr const char* kConfigFile = "config.json";

/// A safetensors file, or a `torch.save` file if its name says so.
struct WeightsFile {
  std::string name;
  DerivedTensors tensors;
  std::map<std::string, std::string> metadata{{"format", "pt"}};
};

/// What a Hugging Face folder is to hold.
struct ModelFolder {
  static std::vector<WeightsFile> weights_from_json(const json::value& list);

  /// The tensors of all the files.
  DerivedTensors tensors() const;
  /// Divides the tensors of a whole model anew into files of at most `max_file_bytes`, with an
  /// index if there are several.
  void divide(int64_t max_file_bytes);
  /// Makes `config` the folder's config.json, for weights in `dtype` if that is given.
  void set_config(const std::string& config, std::optional<at::ScalarType> dtype);
  /// Takes over the files of the folder that the model came from, unless it has its own.
  void inherit(const Files& companions);

  std::vector<WeightsFile> weights;
  DerivedTensor::Call call;
  Files files;  // The configs, the index and the model's code.
  /// The tokenizer that the model came with. It never replaces one that the user has saved. If this
  /// is not set, the folder's tokenizer is not even looked at.
  std::optional<Files> tokenizer;
};

/// The dtype that the text of a config.json names.
at::ScalarType dtype_in_config(const std::string& config);

}  // namespace zeroshard
