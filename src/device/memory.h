#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <span>

#include <ATen/core/Tensor.h>

#include "base/ranges.h"

namespace zeroshard {

/// An uninitialized vector. Large host vectors ask for huge pages, whose first touch is cheaper.
at::Tensor allocate(int64_t numel, at::ScalarType dtype, at::Device device);

/// An uninitialized host vector that `device` can copy to and from without blocking.
at::Tensor allocate_pinned(int64_t numel, at::ScalarType dtype, at::Device device);

/// An uninitialized vector for a moment's use. Taken from malloc, each would leave a hole between
/// long-lived objects that the next cannot use, and a thousand parameters would add 250 MiB.
at::Tensor scratch_vector(int64_t numel, at::ScalarType dtype, at::Device device);

/// The bytes of a contiguous host tensor.
inline std::span<char> bytes_of(const at::Tensor& tensor) {
  return {static_cast<char*>(tensor.data_ptr()), tensor.nbytes()};
}

inline at::Tensor slice(const at::Tensor& vector, Range range) {
  return vector.narrow(0, range.begin, range.size());
}

/// Recycles the buffers that gathers and reductions need on every step. A buffer returns to the
/// pool when its last tensor dies. CUDA's own allocator already does this, and is used as it is.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  explicit BufferPool(at::Device device) : device_(device) {}

  at::Tensor take(int64_t numel, at::ScalarType dtype);
  /// Frees the idle buffers.
  void trim();
  /// How many buffers it has had to allocate.
  int64_t allocations() const { return allocations_; }

 private:
  at::Device device_;
  std::mutex mutex_;
  std::list<at::Tensor> idle_;  // Longest idle first.
  int64_t idle_bytes_ = 0;
  int64_t lent_bytes_ = 0;
  int64_t most_lent_bytes_ = 0;
  std::atomic<int64_t> allocations_ = 0;
};

}  // namespace zeroshard
