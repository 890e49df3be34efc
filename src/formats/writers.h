#pragma once

#include "base/json.h"
#include "formats/stored_tensor.h"

namespace zeroshard {

/// Writes tensors to a file piece by piece, using only a few MiB of memory. The file is written
/// under a temporary name and then renamed, so a partial file never has the final name. The file is
/// on disk when the call returns.
struct TensorWriter {
  /// Writes a safetensors file. Tied tensors are written once, under their first name, which is
  /// what Hugging Face expects.
  void write_safetensors(const fs::path& path, const StoredTensors& tensors) const;
  /// Writes a file that `torch.load(weights_only=True)` can read. If `outer` is given, the file
  /// holds that object with the state dict added under "state_dict".
  void write_torch_file(const fs::path& path, const StoredTensors& tensors,
                        const std::optional<json::object>& outer) const;

  at::ScalarType dtype_of(const StoredTensor& tensor) const {
    return at::isFloatingType(tensor.dtype) ? float_dtype.value_or(tensor.dtype) : tensor.dtype;
  }
  int64_t bytes_of(const StoredTensor& tensor) const {
    return tensor.numel() * static_cast<int64_t>(at::elementSize(dtype_of(tensor)));
  }

  /// If set, floating-point tensors are converted to this dtype.
  std::optional<at::ScalarType> float_dtype;
  /// If set, this function is called with the size of each piece after the piece has been written.
  std::function<void(int64_t bytes)> wrote;
};

}  // namespace zeroshard
