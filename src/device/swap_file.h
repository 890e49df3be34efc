#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include <c10/core/thread_pool.h>

#include "base/file.h"
#include "base/process.h"
#include "device/local_vector.h"
#include "device/memory.h"

namespace zeroshard {

/// The one file in which a process keeps the vectors that it offloads to a folder. The file has no
/// name, so jobs can share the folder, and a job that dies leaves nothing behind.
///
/// One thread performs all reads and writes, past the page cache, in the order in which they were
/// started. After one of them fails, every later use of the file throws that error, because the
/// vectors may then be a mixture of old and new values.
class SwapFile : public std::enable_shared_from_this<SwapFile> {
 public:
  struct Traffic {
    std::atomic<int64_t> bytes_read = 0;
    std::atomic<int64_t> bytes_written = 0;
    std::atomic<double> busy_seconds = 0;     // During which the disk was working.
    std::atomic<double> waiting_seconds = 0;  // During which another thread was waiting for it.
  };

  /// Returns this process's file in `folder`, and creates both if necessary. A file that has failed
  /// is replaced, so that a new model can start again. Half of `window_bytes` is for reading ahead,
  /// and half is for writes that are under way.
  static std::shared_ptr<SwapFile> in(const fs::path& folder, int64_t window_bytes);
  SwapFile(const fs::path& folder, int64_t window_bytes);

  /// Reserves space on the disk for a vector of zeros, whose pieces will travel to and from
  /// `device`.
  LocalVector allocate(int64_t numel, at::ScalarType dtype, at::Device device);
  /// Blocks until all writes have ended. Throws if any read or write has failed.
  void flush();

  const fs::path& folder() const { return folder_; }
  const Traffic& traffic() const { return traffic_; }

 private:
  class Extent;

  /// Queues `work` for the file's thread.
  Transfer start(std::function<void()> work);
  /// Blocks while too many bytes are waiting to be written, and then queues `work`.
  Transfer start_write(int64_t bytes, std::function<void()> work);
  void transfer(int64_t offset, std::span<char> bytes, Direction direction);
  void transfer_aligned(int64_t offset, std::span<char> bytes, Direction direction);
  void release(Range extent);

  Creator creator_;
  fs::path folder_;
  int64_t window_bytes_;
  File file_;
  Traffic traffic_;
  std::atomic<bool> has_failed_ = false;
  std::shared_ptr<BufferPool> pool_ = std::make_shared<BufferPool>(at::kCPU);

  std::mutex space_mutex_;
  int64_t end_ = 0;
  std::multimap<int64_t, int64_t> free_extents_;  // From a size to an offset.

  std::mutex writes_mutex_;
  std::deque<std::pair<Transfer, int64_t>> writes_;  // The latest writes, each with its size.
  int64_t written_bytes_ = 0;                        // The total of those sizes.

  // Only the file's thread uses the next two.
  at::Tensor bounce_;  // Aligned memory, for a transfer that is not aligned itself.
  std::optional<std::string> failure_;
  // The thread is declared last, so that it ends before the members that it uses.
  c10::ThreadPool thread_{1};
};

}  // namespace zeroshard
