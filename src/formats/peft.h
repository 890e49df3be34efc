#pragma once

// The folders in which Hugging Face's PEFT keeps LoRA adapters.

#include <map>

#include "formats/model_folder.h"

namespace zeroshard {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
/// What follows a layer's name in the names of its adapter's two matrices.
inline constexpr const char* kLoraA = ".lora_A.weight";
inline constexpr const char* kLoraB = ".lora_B.weight";

/// The settings of one layer's adapter.
struct AdapterSettings {
  int64_t rank = 0;
  double scale = 0;
  double dropout = 0;
  bool transposed = false;  // Whether the layer's weight is [in, out].
  /// Whether the model reads the weight without calling the layer. PEFT's adapter would miss that.
  bool is_read_directly = false;
  /// Above 0 for a stack of experts, whose layer has the name of that parameter.
  int64_t experts = 0;
  /// PEFT wraps a module once for each adapted stack. This many wrappers lie around this stack's.
  int64_t outer_wrappers = 0;

  std::string weight_name(const std::string& layer) const {
    return experts > 0 ? layer : layer + ".weight";
  }
  /// The name in the model of the matrix kLoraA or kLoraB.
  std::string matrix_name(const std::string& layer, const char* matrix) const {
    return experts > 0 ? layer + "_" + (matrix + 1) : layer + matrix;
  }
};
using AdaptersByLayer = std::map<std::string, AdapterSettings>;

struct PeftFolder {
  /// The names of a model's stacks of experts, in the model's order, and their numbers of experts.
  using Stacks = std::vector<std::pair<std::string, int64_t>>;
  /// Throws if the adapters use a variant of LoRA whose arithmetic is different.
  static PeftFolder read(const fs::path& folder, const Stacks& stacks);
  /// The name in the model of a tensor in the file.
  std::string name_in_model(std::string saved) const;

  fs::path weights_file;
  AdaptersByLayer adapters;
  /// The adapters' matrices, and any other tensors, under their names in the model.
  StoredTensors tensors;
  std::vector<std::string> whole_modules;  // The modules that were trained without adapters.
  std::map<std::string, std::string> stack_matrices;  // From PEFT's names to the model's.
};

/// Describes a folder for PEFT. `tensors` have their names in the model, and `base_model` may be
/// empty.
ModelFolder adapter_folder(const AdaptersByLayer& adapters, const DerivedTensors& tensors,
                           const std::set<std::string>& whole_modules,
                           const std::string& base_model, bool is_language_model);

/// Sets `outer_wrappers` for the adapters of `stacks`.
void count_wrappers(AdaptersByLayer& adapters, const PeftFolder::Stacks& stacks);

}  // namespace zeroshard
