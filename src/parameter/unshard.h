#pragma once

#include "base/fail.h"
#include "parameter/materialize.h"

namespace zeroshard {

enum class Buffers : uint8_t {
  kRecycled,  // For the gathers of every step.
  kOneOff,    // Freed with the last page that uses them.
};

/// Whether a chunk is so small that the copy to pack it costs less than a collective of its own.
inline bool worth_packing(int64_t chunk_bytes, at::Device device) {
  return chunk_bytes <= (device.is_cpu() ? 256 << 10 : 1 << 20);
}

/// Collective. Starts filling `whole` for the settled pages that lack it. Large ones are gathered
/// straight into place, and small neighbours are packed into one collective.
void start_gathers(Pages pages, Buffers buffers);

/// Collective. Starts filling `whole` from the shards again, for pages that have it already.
void start_refresh(Pages pages);

/// Returns when the current stream, or on the CPU the thread, can read `whole`.
void await_gather(Page& page);

/// Frees `whole` unless the page is open.
void evict(Page& page);

/// Collective. The whole vector, on the page's device, of which `local` is this rank's range.
at::Tensor gather_whole(const Page& page, const at::Tensor& local, const std::string& what);

/// Collective. The same in the tensor's shape, joined with the other slices if it is split.
at::Tensor gather_unsplit(const Page& page, const at::Tensor& local, const std::string& what);

/// Collective. The unsplit tensor, given this rank's slice of it.
at::Tensor join(const Split& split, Group& group, const at::Tensor& own, const std::string& what);

/// The slice, as a matrix that shares the memory of the contiguous `unsplit`.
at::Tensor view_of_slice(const Split& split, const at::Tensor& unsplit);

[[noreturn]] inline void refuse_guarded_write(const std::string& parameter) {
  fail(parameter,
       " was written inside a read-only zs::GatheredParameters guard. Give the guard a "
       "source rank to make it writable.");
}

/// Keeps parameters whole and open while it lives.
class UnshardGuard {
 public:
  /// Collective, unless all the pages are open already. Owners may prefetch.
  static UnshardGuard for_operation(Pages pages);
  /// Collective. Bypasses the owners, so that their plans are not disturbed.
  static UnshardGuard for_guard(Pages pages, Buffers buffers);

  UnshardGuard(UnshardGuard&& other) noexcept : pages_(std::exchange(other.pages_, {})) {}
  UnshardGuard& operator=(UnshardGuard&&) = delete;
  ~UnshardGuard();

 private:
  UnshardGuard() = default;
  void hold(const PagePtr& page);

  c10::SmallVector<PagePtr, 4> pages_;
};

}  // namespace zeroshard
