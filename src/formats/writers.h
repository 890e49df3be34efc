#pragma once

#include "base/json.h"
#include "formats/stored_tensor.h"

namespace zeroshard {

/// Streams tensors into a file, in a few MiB of memory. A file appears whole or not at all.
struct TensorWriter {
  /// Tied tensors are written once, under their first name, which is what Hugging Face expects.
  void write_safetensors(const fs::path& path, const StoredTensors& tensors) const;
  /// A file for `torch.load(weights_only=True)`. With `outer`, the state dict goes into that object
  /// under "state_dict".
  void write_torch_file(const fs::path& path, const StoredTensors& tensors,
                        const std::optional<json::object>& outer) const;

  at::ScalarType dtype_of(const StoredTensor& tensor) const {
    return at::isFloatingType(tensor.dtype) ? float_dtype.value_or(tensor.dtype) : tensor.dtype;
  }
  int64_t bytes_of(const StoredTensor& tensor) const {
    return tensor.numel() * static_cast<int64_t>(at::elementSize(dtype_of(tensor)));
  }

  std::optional<at::ScalarType> float_dtype;
  std::function<void(int64_t bytes)> wrote;
};

}  // namespace zeroshard
