#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <zeroshard/checkpoint.h>

namespace zeroshard {

struct LoadWeightsOptions {
  /// Parameters and buffers that the source lacks keep their values.
  bool allow_missing = false;
  bool allow_unexpected = true;
  /// So do those whose shape differs.
  bool allow_mismatched = false;
  /// Turns a name in the source into the module's. An empty result drops the tensor.
  std::function<std::string(const std::string&)> rename;
  /// For a folder of checkpoints. By default the latest.
  std::string tag;
  Progress progress;
};

/// By the module's names, after `rename`.
struct LoadReport {
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
  std::vector<std::string> mismatched;
};

/// Loads weights and buffers from a checkpoint (ours or DeepSpeed's), a Hugging Face folder, the
/// name of a model in the local Hugging Face cache, a safetensors file or a `torch.save` file.
///
/// Collective if the module has sharded parameters: each rank then reads only its own ranges, and
/// initializers that are still pending never run. If an engine owns them, their masters follow and
/// its counters stay. For a plain module it is a local call.
ZEROSHARD_API LoadReport load_weights(ModuleRef module, const std::filesystem::path& source,
                                      const LoadWeightsOptions& options = {});

/// Writes the module as `consolidate` would. `model_config` becomes a folder's config.json.
/// Collective if the module is sharded, and then all ranks must see the same file system.
/// There is no checkpoint to choose, so `options.tag` must be empty.
ZEROSHARD_API void save_weights(ModuleRef module, const std::filesystem::path& output,
                                const std::string& model_config = {},
                                const ConsolidateOptions& options = {});

/// The text of the config.json of anything that `load_weights` takes, or nothing if it has none.
ZEROSHARD_API std::string read_model_config(const std::filesystem::path& source);

}  // namespace zeroshard
