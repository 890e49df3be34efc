#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <span>

#include <ATen/core/Tensor.h>

#include "base/ranges.h"

namespace zeroshard {

/// Allocates an uninitialized 1-D tensor, called a vector here. Large host vectors ask the kernel
/// for huge pages, which make the first write to the memory cheaper.
at::Tensor allocate(int64_t numel, at::ScalarType dtype, at::Device device);

/// Allocates an uninitialized host vector that `device` can copy to and from without blocking. It
/// is for temporary use: kernels/pinned.h has the same for a vector that lasts.
at::Tensor allocate_pinned(int64_t numel, at::ScalarType dtype, at::Device device);

/// Returns an uninitialized vector for temporary use. Host vectors come from a shared pool, because
/// temporaries from malloc leave unusable holes between long-lived objects. With a thousand
/// parameters, those holes would add 250 MiB.
at::Tensor scratch_vector(int64_t numel, at::ScalarType dtype, at::Device device);

/// Returns the bytes of a contiguous host tensor.
inline std::span<char> bytes_of(const at::Tensor& tensor) {
  return {static_cast<char*>(tensor.data_ptr()), tensor.nbytes()};
}

inline at::Tensor slice(const at::Tensor& vector, Range range) {
  return vector.narrow(0, range.begin, range.size());
}

/// Recycles the host buffers that gathers and reductions need on every step. A buffer returns to
/// the pool when the last tensor that uses it is destroyed. On a GPU the pool only forwards to
/// PyTorch's caching allocator, which already recycles memory. A pool must be owned by a
/// shared_ptr.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  explicit BufferPool(at::Device device) : device_(device) {}

  /// Returns an uninitialized vector, reusing an idle buffer of a similar size if there is one.
  at::Tensor take(int64_t numel, at::ScalarType dtype);
  /// Frees the idle buffers.
  void trim();
  /// Returns how many pooled buffers were newly allocated because no idle buffer fitted.
  int64_t allocations() const { return allocations_; }

 private:
  at::Device device_;
  std::mutex mutex_;
  std::list<at::Tensor> idle_;  // The buffer that has been idle longest comes first.
  int64_t idle_bytes_ = 0;
  int64_t lent_bytes_ = 0;
  int64_t most_lent_bytes_ = 0;
  std::atomic<int64_t> allocations_ = 0;
};

}  // namespace zeroshard
