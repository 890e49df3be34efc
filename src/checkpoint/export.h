#pragma once

#include <zeroshard/checkpoint.h>

#include "checkpoint/fine_tuning.h"
#include "formats/model_folder.h"

namespace zeroshard {

/// A model to be written whole, which may be in files or in memory.
struct Exported {
  /// Under the model's own names, and in the dtypes that are kept if no other is wanted.
  DerivedTensors tensors;
  std::set<std::string> buffers;
  FineTuning tuning;
  std::string config;  // The text of config.json, if the caller or the source gives one.
  /// Whether the tensors' dtypes are those that were published, and not those of training.
  bool has_own_dtypes = false;

  /// The folder that the model's own library would save, if it has one.
  std::function<std::optional<ModelFolder>(const fs::path& scratch, bool merged)> publish;
  bool has_library_adapters = false;
  std::function<std::set<std::string>(at::ScalarType)> kept_in_fp32;

  /// The files that the weights are read from, if any, and the folder with their tokenizer.
  fs::path source;
  fs::path root;
  bool takes_base_tokenizer = true;
  /// The entries that stand beside "state_dict" in a nested file.
  std::function<json::object()> outer_state = [] { return json::object(); };

  /// Returns readers for the tensors, which will be read in this order.
  std::function<StoredTensors(const DerivedTensors&, const DerivedTensor::Call&)> open;
};

/// Writes `output` in the format that its name selects, as `consolidate` documents.
void export_model(const Exported& model, const fs::path& output, const ConsolidateOptions& options);

}  // namespace zeroshard
