#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "simulator/streams.h"

namespace zeroshard::simulator {

/// Behaves as LibTorch's caching allocator does: freed memory returns at once to the pool of the
/// stream on which it was allocated, unless `recordStream` withholds it.
c10::DeviceAllocator& device_allocator();
c10::Allocator& pinned_allocator();
/// Allocates pinned memory, and counts it as `counted` bytes.
void* pin(size_t bytes, size_t counted);
void unpin(void* address);

/// Keeps device memory from reuse until `stream` has passed the point at which the memory is freed.
void record_stream(const void* address, c10::Stream stream);
/// The simulator assumes the worst: a stream has passed a point only once the host has waited.
void release_withheld_memory(const Clock& host);

/// While it lives, messages about this thread's allocations name this operation and tensor.
class AllocationPurpose {
 public:
  AllocationPurpose(std::string operation, std::string tensor);
  AllocationPurpose(const AllocationPurpose&) = delete;
  AllocationPurpose& operator=(const AllocationPurpose&) = delete;
  ~AllocationPurpose();

  const std::string operation;
  const std::string tensor;
};

}  // namespace zeroshard::simulator
