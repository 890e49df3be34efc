#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <zeroshard/checkpoint.h>

namespace zeroshard {

struct LoadWeightsOptions {
  /// If true, a parameter or buffer that the source lacks keeps its current values. Otherwise that
  /// is an error.
  bool allow_missing = false;
  /// If true, a tensor in the source that the module lacks is skipped. Otherwise that is an error.
  bool allow_unexpected = true;
  /// If true, a tensor whose shape differs from the source's keeps its current values. Otherwise
  /// that is an error.
  bool allow_mismatched = false;
  /// Maps a tensor's name in the source to its name in the module. If the function returns an empty
  /// string, the tensor is skipped.
  std::function<std::string(const std::string&)> rename;
  /// Selects the checkpoint to load when the source is a folder of checkpoints. If empty, the
  /// latest checkpoint is loaded.
  std::string tag;
  Progress progress;
  /// If true, a sharded parameter that no engine owns is read only when its values are first
  /// needed, so a model can go from one set of files to another without ever being in memory. The
  /// source's files must not change until then.
  bool lazy = false;
};

/// Lists the tensors that were not loaded: those that the source lacks, those that the module
/// lacks, and those whose shapes differ. Names from the source are given as `rename` mapped them.
struct LoadReport {
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
  std::vector<std::string> mismatched;
};

/// Loads weights and buffers from a zeroshard or DeepSpeed checkpoint, a Hugging Face folder, the
/// name of a model in the local Hugging Face cache, a safetensors file or a `torch.save` file.
///
/// The call is collective if the module has sharded parameters, and local otherwise. Each rank
/// reads only the data of its own shards, and a loaded parameter's deferred initialization never
/// runs. If an engine owns the parameters, its master weights are updated too, and its step
/// counters are unchanged.
///
/// Weights that bitsandbytes has quantized are decoded. A checkpoint with LoRA adapters is loaded
/// together with its base, and if the module has no adapters, they are merged into its weights.
ZEROSHARD_API LoadReport load_weights(ModuleRef module, const std::filesystem::path& source,
                                      const LoadWeightsOptions& options = {});

/// Writes the module's weights and buffers in one of the formats of `consolidate`. If the output is
/// a Hugging Face folder, `model_config` becomes its config.json. The call is collective if the
/// module is sharded, and all ranks must then see the same file system. `options.tag` must be
/// empty, because there is no checkpoint to select.
ZEROSHARD_API void save_weights(ModuleRef module, const std::filesystem::path& output,
                                const std::string& model_config = {},
                                const ConsolidateOptions& options = {});

/// Returns the text of the config.json that belongs to `source`, or an empty string if there is
/// none. `source` may be anything that `load_weights` accepts.
ZEROSHARD_API std::string read_model_config(const std::filesystem::path& source);

}  // namespace zeroshard
