#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <c10/core/ScalarType.h>

#include <zeroshard/parameters.h>

namespace zeroshard {

/// A callback that a long operation calls periodically with the number of bytes done so far and the
/// total number of bytes.
using Progress = std::function<void(int64_t done, int64_t total)>;

struct SaveOptions {
  /// The name of the checkpoint's own folder. The default is `step-N`, where N is the number of
  /// steps. Saving under an existing tag replaces that checkpoint.
  std::string tag;
  /// Any JSON text to store in the checkpoint, such as the position in the dataset. Only rank 0's
  /// value is saved.
  std::string user_state = "{}";
  /// The text of the model's Hugging Face config.json. `consolidate` writes this text to
  /// config.json when its output is a Hugging Face folder.
  std::string model_config;
  /// If set, a successful save keeps this many of the newest checkpoints in the folder and deletes
  /// the older ones. Permanent checkpoints, and your own copies and links, are neither counted nor
  /// deleted.
  std::optional<int> keep_last;
  /// If true, the save returns once the state has been copied in memory, and the files are written
  /// in the background. If writing fails, a later call to the engine's `step`, `save_checkpoint`,
  /// `load_checkpoint` or `wait_for_checkpoint` throws the error. Only an engine can save
  /// asynchronously. An engine that keeps state on disk writes the files before it returns.
  bool asynchronous = false;
  /// If true, `keep_last` never deletes this checkpoint, as suits the best one so far. A save under
  /// the same tag still replaces it.
  bool permanent = false;
};

struct LoadOptions {
  /// The tag of the checkpoint to load. If empty, the latest checkpoint is loaded.
  std::string tag;
  /// If true, only the weights and buffers are loaded. The optimizer state, the step counters and
  /// the random state keep their current values.
  bool weights_only = false;
  Progress progress;
  /// If true, the learning rates and weight decays in `EngineOptions::groups` take effect.
  /// Otherwise the saved ones replace them, with a notice where they differ.
  bool keep_group_settings = false;
};

/// Describes the checkpoint that `Engine::load_checkpoint` loaded.
struct LoadedCheckpoint {
  std::filesystem::path path;
  /// The value of `Engine::steps()` when the checkpoint was saved.
  int64_t steps = 0;
  /// The JSON that was saved as `SaveOptions::user_state`.
  std::string user_state;
};

struct ConsolidateOptions {
  /// The tag of the checkpoint to read. If empty, the latest checkpoint is read.
  std::string tag;
  /// The dtype in which floating-point tensors are written, except those that the model pins to
  /// fp32. The default is fp32. But the folder of a model from transformers, PEFT or diffusers has
  /// the dtypes that the library itself would save.
  std::optional<c10::ScalarType> dtype;
  /// If true, the weights are stored under the key "state_dict", beside the saved user state and
  /// "global_step", as in a PyTorch Lightning checkpoint. The output must be a `.pt` file.
  bool nested = false;
  /// When the output is a Hugging Face folder, each file holds at most this many bytes of tensors.
  /// A larger tensor gets a file of its own. The default is 5 GB, or the library's own limit.
  std::optional<int64_t> max_file_bytes;
  Progress progress;
  /// For a model with LoRA adapters. If true, the output is the whole model, with the adapters
  /// added to its weights. Otherwise the output is the adapters alone, in the format of PEFT.
  bool merge = false;
  /// The model from which training started, if that has moved or the checkpoint does not name it.
  /// It supplies the frozen weights that the checkpoint leaves out, and the tokenizer and the
  /// generation config if none lie beside the checkpoint.
  std::filesystem::path base;
  /// If true, the dtype that the model's config.json names replaces `dtype`. Buffers and adapters
  /// keep their own.
  bool source_dtype = false;
};

struct InspectOptions {
  /// The tag of the checkpoint to inspect. If empty, the latest checkpoint is inspected.
  std::string tag;
  /// If true, every file of the checkpoint is read and compared with its checksums.
  bool verify = true;
  Progress progress;
};

/// Collective. Saves a module without an engine, so the checkpoint holds weights and buffers but no
/// optimizer state. A module with no sharded parameter is left as it is, and rank 0's values are
/// saved. Any other module is sharded first. Shards that have not been allocated yet stay so, and
/// their values are computed as they are written. Returns the path of the new
/// checkpoint inside `folder`.
ZEROSHARD_API std::filesystem::path save_checkpoint(ModuleRef module,
                                                    const std::filesystem::path& folder,
                                                    const SaveOptions& options = {});

/// Returns the paths of the complete checkpoints in `folder`, oldest first.
ZEROSHARD_API std::vector<std::filesystem::path> list_checkpoints(
    const std::filesystem::path& folder);

/// Not collective. Returns a checkpoint's manifest as JSON, with the keys "path" and "verified"
/// added. Throws if the manifest, or under `options.verify` any other file of the checkpoint, does
/// not match its checksum.
ZEROSHARD_API std::string inspect_checkpoint(const std::filesystem::path& checkpoint,
                                             const InspectOptions& options = {});

/// Not collective. Merges the shards of a zeroshard or DeepSpeed checkpoint into full weights, and
/// writes them piece by piece to `output`. The name of `output` selects the format: a
/// `.safetensors` file, a `torch.save` file (`.pt`, `.pth`, `.bin` or `.ckpt`) or, for any other
/// name, a Hugging Face folder, which also gets the tokenizer and the generation config. However
/// the process ends, the output is the earlier model or the new one. An output that would overwrite
/// the input is an error.
ZEROSHARD_API void consolidate(const std::filesystem::path& checkpoint,
                               const std::filesystem::path& output,
                               const ConsolidateOptions& options = {});

}  // namespace zeroshard
