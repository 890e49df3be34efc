#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "base/file.h"
#include "base/split.h"

namespace zeroshard {

/// A tensor in a file, of which any range can be read alone.
struct StoredTensor {
  using Reader = std::function<void(std::span<char> out, int64_t first)>;

  int64_t numel() const { return element_count(shape); }
  int64_t element_bytes() const { return static_cast<int64_t>(at::elementSize(dtype)); }
  int64_t bytes() const { return numel() * element_bytes(); }
  /// Fills a contiguous tensor of any dtype and device with the elements from `first` on, using a
  /// few MiB of scratch at most.
  void read_into(const at::Tensor& out, int64_t first = 0) const;
  /// One tensor-parallel rank's slice of it.
  StoredTensor sliced(const Split& split) const;

  std::string name;
  at::ScalarType dtype = at::kFloat;
  Shape shape;
  /// Row-major elements in `dtype`. May be called from several threads.
  Reader read;
  /// Other names of the same tensor.
  std::vector<std::string> aliases;
};

using StoredTensors = std::vector<StoredTensor>;

/// Reads elements that lie in order from `offset` on.
StoredTensor::Reader contiguous_reader(std::shared_ptr<const File> file, int64_t offset,
                                       at::ScalarType dtype);

/// The size of a tensor that a file describes. Throws past 32 dimensions or 2^56 bytes.
int64_t checked_bytes(const Shape& shape, at::ScalarType dtype, const std::string& what);

/// Opens a file of weights, with a plain message for what is found in place of one.
std::shared_ptr<const File> open_weights_file(const fs::path& path);

}  // namespace zeroshard
