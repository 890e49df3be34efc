#pragma once

#include <memory>
#include <span>
#include <vector>

#include <ATen/SequenceNumber.h>

#include "parameter/managed_storage.h"

namespace zeroshard {

/// A stretch of a forward pass in which ranks may use `pages` differently. Its autograd nodes are
/// those with sequence numbers in [begin, end).
struct GuardedRegion {
  std::vector<PagePtr> pages;
  uint64_t begin = 0;
  uint64_t end = 0;
  int64_t opened_at = 0;
  int64_t closed_at = 0;

  /// The clock of `opened_at` and `closed_at`, which ticks whenever it is read.
  static int64_t now() {
    static std::atomic<int64_t> clock = 0;
    return ++clock;
  }
  void close() {
    end = at::sequence_number::peek();
    closed_at = now();
  }
};

/// How an engine takes over the paging of its parameters.
class ParameterOwner {
 public:
  virtual ~ParameterOwner() = default;

  /// Starts gathering `page`, unless it is here or on its way, and whatever should follow it.
  virtual void fault(Page& page) = 0;
  /// Whether a page that no operation needs any more should stay gathered.
  virtual bool expects(const Page& page) const = 0;
  /// A writable guard has changed the shard.
  virtual void rewritten(Page& page) = 0;
  virtual void diverged(const std::shared_ptr<GuardedRegion>& divergence) = 0;
};

/// Collects the divergences that end on this thread while it lives.
class GuardedRegionLog {
 public:
  GuardedRegionLog() : outer_(std::exchange(current(), this)) {}
  GuardedRegionLog(const GuardedRegionLog&) = delete;
  GuardedRegionLog& operator=(const GuardedRegionLog&) = delete;
  ~GuardedRegionLog() { current() = outer_; }

  static void add(const std::shared_ptr<GuardedRegion>& divergence) {
    for (GuardedRegionLog* log = current(); log != nullptr; log = log->outer_) {
      log->entries.push_back(divergence);
    }
  }

  std::vector<std::shared_ptr<GuardedRegion>> entries;

 private:
  static GuardedRegionLog*& current() {
    thread_local GuardedRegionLog* log = nullptr;
    return log;
  }

  GuardedRegionLog* outer_;
};

}  // namespace zeroshard
