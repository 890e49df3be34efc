#include "device/memory.h"

#include <sys/mman.h>

#include <ATen/ATen.h>

#include "base/fail.h"

namespace zeroshard {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.
// Host vectors of at least this size get their own mmap. In malloc's heap, shards this large would
// leave holes between them that add about 10% to memory use.
constexpr int64_t kSmallestMapped = int64_t{128} << 10;
// Smaller buffers bypass the pool, because malloc already recycles them well.
constexpr int64_t kSmallestPooled = int64_t{64} << 10;

}  // namespace

at::Tensor allocate(int64_t numel, at::ScalarType dtype, at::Device device) {
  const auto options = at::TensorOptions(dtype).device(device);
  const int64_t bytes = numel * static_cast<int64_t>(at::elementSize(dtype));
  if (!device.is_cpu() || bytes < kSmallestMapped) return at::empty({numel}, options);

  const size_t mapped = bytes < kHugePage ? bytes : bytes + kHugePage;
  void* base = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) {
    fail("out of host memory while allocating ", bytes >> 20, " MiB. Use more ranks or hosts.");
  }
  void* start = base;
  const int64_t in_huge_pages = bytes / kHugePage * kHugePage;
  if (size_t room = mapped; bytes >= kHugePage) {
    std::align(kHugePage, bytes, start, room);
    // Request huge pages only for the part that fills them completely. A partly used huge page at
    // the end would waste memory.
    ::madvise(start, in_huge_pages, MADV_HUGEPAGE);
  }
  // Populate the remaining ordinary pages in one call, which is cheaper than a page fault for each.
  ::madvise(static_cast<char*>(start) + in_huge_pages, bytes - in_huge_pages, kPopulateWrite);
  return at::from_blob(start, {numel}, [base, mapped](void*) { ::munmap(base, mapped); }, options);
}

at::Tensor allocate_pinned(int64_t numel, at::ScalarType dtype, at::Device device) {
  if (device.is_cpu()) return allocate(numel, dtype, device);
  return at::empty({numel}, at::TensorOptions(dtype).pinned_memory(true));
}

at::Tensor scratch_vector(int64_t numel, at::ScalarType dtype, at::Device device) {
  static const auto kHostPool = std::make_shared<BufferPool>(at::kCPU);
  return device.is_cpu() ? kHostPool->take(numel, dtype) : allocate(numel, dtype, device);
}

at::Tensor BufferPool::take(int64_t numel, at::ScalarType dtype) {
  const int64_t bytes = numel * static_cast<int64_t>(at::elementSize(dtype));
  if (!device_.is_cpu() || bytes < kSmallestPooled) return allocate(numel, dtype, device_);

  const std::scoped_lock lock(mutex_);
  auto best = idle_.end();
  for (auto it = idle_.begin(); it != idle_.end(); ++it) {
    const bool fits = it->numel() >= bytes && it->numel() <= bytes + bytes / 2;
    if (fits && (best == idle_.end() || it->numel() <= best->numel())) best = it;
  }
  at::Tensor buffer;
  if (best != idle_.end()) {
    buffer = std::move(*best);
    idle_.erase(best);
    idle_bytes_ -= buffer.numel();
  } else {
    // No idle buffer fits. Free the oldest idle buffers before allocating, so that a model whose
    // layers all differ in size does not keep a buffer for every size.
    while (idle_bytes_ > most_lent_bytes_ + bytes) {
      idle_bytes_ -= idle_.front().numel();
      idle_.pop_front();
    }
    buffer = allocate(bytes, at::kByte, device_);
    ++allocations_;
  }
  lent_bytes_ += buffer.numel();
  most_lent_bytes_ = std::max(most_lent_bytes_, lent_bytes_);
  auto give_back = [weak = weak_from_this(), buffer](void*) {
    const auto pool = weak.lock();
    if (!pool) return;
    const std::scoped_lock relock(pool->mutex_);
    pool->lent_bytes_ -= buffer.numel();
    pool->idle_bytes_ += buffer.numel();
    pool->idle_.push_back(buffer);
  };
  return at::from_blob(buffer.data_ptr(), {numel}, give_back, at::TensorOptions(dtype));
}

void BufferPool::trim() {
  const std::scoped_lock lock(mutex_);
  idle_.clear();
  idle_bytes_ = 0;
  most_lent_bytes_ = lent_bytes_;
}

}  // namespace zeroshard
