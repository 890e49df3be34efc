#pragma once

#include <map>

#include "base/json.h"
#include "formats/stored_tensor.h"

namespace zeroshard {

/// Writes tensors to a file piece by piece, using only a few MiB of memory. The file is written
/// under a temporary name and then renamed, so a partial file never has the final name. The file is
/// on disk when the call returns.
struct TensorWriter {
  /// Writes a safetensors file, with the widest dtypes first, and otherwise in order. Tied tensors
  /// are written once, under their first name, which is what Hugging Face expects.
  void write_safetensors(const fs::path& path, const StoredTensors& tensors,
                         const std::map<std::string, std::string>& metadata = {
                             {"format", "pt"}}) const;
  /// Writes a file that `torch.load(weights_only=True)` can read. If `outer` is given, the file
  /// holds that object with the state dict added under "state_dict".
  void write_torch_file(const fs::path& path, const StoredTensors& tensors,
                        const std::optional<json::object>& outer) const;

  /// If set, this function is called with the size of each piece after the piece has been written.
  std::function<void(int64_t bytes)> wrote;
};

}  // namespace zeroshard
