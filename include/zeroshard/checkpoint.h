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

/// Called now and then with the bytes done so far and the total.
using Progress = std::function<void(int64_t done, int64_t total)>;

struct SaveOptions {
  /// The name of the checkpoint's folder. By default `step-N`. Saving a tag again replaces it.
  std::string tag;
  /// Any JSON, such as the position in the data. Rank 0's is kept.
  std::string user_state = "{}";
  /// The model's Hugging Face config.json, which consolidating into a folder writes out.
  std::string model_config;
  /// After a successful save, deletes the oldest checkpoints in the folder beyond this many.
  std::optional<int> keep_last;
  /// Returns after one copy in memory. A failure is thrown by the next step, save, load or wait.
  bool asynchronous = false;
};

struct LoadOptions {
  /// By default the latest.
  std::string tag;
  /// Leaves the optimizer state, the counters and the random state as they are.
  bool weights_only = false;
  Progress progress;
};

struct LoadedCheckpoint {
  std::filesystem::path path;
  int64_t steps = 0;
  std::string user_state;
};

struct ConsolidateOptions {
  std::string tag;
  /// Of the floating-point tensors.
  c10::ScalarType dtype = c10::kFloat;
  /// For a `.pt` file: puts the weights under "state_dict", beside the user's state and
  /// "global_step", as Lightning does.
  bool nested = false;
  /// For a folder: starts a new file rather than exceed this size.
  int64_t max_file_bytes = 5'000'000'000;
  Progress progress;
};

struct InspectOptions {
  std::string tag;
  bool verify = true;
  Progress progress;
};

/// Collective. Calls `zs::shard`, and saves the weights and buffers alone. Returns the checkpoint's
/// folder.
ZEROSHARD_API std::filesystem::path save_checkpoint(ModuleRef module,
                                                    const std::filesystem::path& folder,
                                                    const SaveOptions& options = {});

/// The complete checkpoints in a folder, oldest first.
ZEROSHARD_API std::vector<std::filesystem::path> list_checkpoints(
    const std::filesystem::path& folder);

/// Not collective. Returns a checkpoint's manifest, as JSON with "path" and "verified" added.
/// Throws if any byte of it fails its checksum.
ZEROSHARD_API std::string inspect_checkpoint(const std::filesystem::path& checkpoint,
                                             const InspectOptions& options = {});

/// Not collective. Streams the weights of a checkpoint, ours or DeepSpeed's, into a `.safetensors`
/// file, a `.pt` file (also `.pth`, `.bin` and `.ckpt`) or, for any other name, a Hugging Face
/// folder.
ZEROSHARD_API void consolidate(const std::filesystem::path& checkpoint,
                               const std::filesystem::path& output,
                               const ConsolidateOptions& options = {});

}  // namespace zeroshard
