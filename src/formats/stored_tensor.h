#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "base/file.h"
#include "base/split.h"
#include "kernels/encoding_math.h"

namespace zeroshard {

/// Describes a tensor in a file. Any range of its elements can be read without loading the rest.
struct StoredTensor {
  using Reader = std::function<void(std::span<char> out, int64_t first)>;

  int64_t numel() const { return element_count(shape); }
  int64_t element_bytes() const { return static_cast<int64_t>(at::elementSize(dtype)); }
  int64_t bytes() const { return numel() * element_bytes(); }
  /// Fills `out` with the elements from index `first` on. `out` must be contiguous but may have any
  /// dtype and device. A conversion uses at most a few MiB of scratch memory.
  void read_into(const at::Tensor& out, int64_t first = 0) const;
  /// Returns a StoredTensor that reads one tensor-parallel rank's slice of this tensor.
  StoredTensor sliced(const Split& split) const;

  std::string name;
  at::ScalarType dtype = at::kFloat;
  Shape shape;
  /// Fills `out` with the raw elements in `dtype`, starting at the row-major index `first`. The
  /// function may be called from several threads at once.
  Reader read;
  /// The other names under which the same tensor is stored, as with tied weights.
  std::vector<std::string> aliases;
  /// True for a buffer that may have another shape in the model that loads it.
  bool resizable = false;
  /// Set if the values are decoded from a published model's codes, which this encoding can hold.
  std::optional<Encoding> codes;
};

using StoredTensors = std::vector<StoredTensor>;

/// Returns a reader for a tensor that is stored contiguously, starting at byte `offset` of `file`.
StoredTensor::Reader contiguous_reader(std::shared_ptr<const File> file, int64_t offset,
                                       at::ScalarType dtype);

/// Validates a shape that was read from a file, and returns the tensor's size in bytes. Throws,
/// naming `what`, for a negative size, more than 32 dimensions or more than 2^56 bytes.
int64_t checked_bytes(const Shape& shape, at::ScalarType dtype, const std::string& what);

/// Opens a weight file. Throws a specific error if the file is a Git LFS pointer or is too short to
/// have a header.
std::shared_ptr<const File> open_weights_file(const fs::path& path);

}  // namespace zeroshard
