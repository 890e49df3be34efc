#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include <ATen/SequenceNumber.h>

#include "base/fail.h"
#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// The part of a forward pass that ran under one GatheredParameters guard, or in one call of an
/// operator such as `gru`. Its backward may take the parameters' pointers, or use them many times,
/// so backward holds them for the whole region.
struct GuardedRegion {
  std::vector<ParameterPtr> parameters;
  /// The autograd nodes of the region are those whose sequence numbers are in [begin, end).
  uint64_t begin = 0;
  uint64_t end = 0;
  /// When the guard began and ended, by `now()`. Unlike sequence numbers, these times are never
  /// equal.
  int64_t opened_at = 0;
  int64_t closed_at = 0;

  /// A clock that ticks whenever it is read.
  static int64_t now() {
    static std::atomic<int64_t> clock = 0;
    return ++clock;
  }
  /// Ends the region here, or extends it to here if it has ended already.
  void close() {
    end = at::sequence_number::peek();
    closed_at = now();
  }
};

/// Marks where a guarded region begins.
class GuardedRegionStart {
 public:
  /// Ends the region here, and offers it to every GuardedRegionQueue. Does nothing
  /// if no backward pass can follow.
  void end(Parameters parameters) const;

 private:
  uint64_t first_node_ = at::sequence_number::peek();
  int64_t time_ = GuardedRegion::now();
};

/// The guarded regions that an engine's next backward passes may run through. The regions need not
/// be in the engine's own model, because a loss can flow through other models.
class GuardedRegionQueue {
 public:
  using Filter = std::function<bool(const GuardedRegion&)>;

  /// While the queue lives, it receives each region that ends, on any thread, and that `wants`
  /// accepts.
  explicit GuardedRegionQueue(Filter wants);
  GuardedRegionQueue(const GuardedRegionQueue&) = delete;
  GuardedRegionQueue& operator=(const GuardedRegionQueue&) = delete;
  ~GuardedRegionQueue();

  static void offer(const std::shared_ptr<GuardedRegion>& region);
  std::vector<std::shared_ptr<GuardedRegion>> regions() const;
  void clear();

 private:
  Filter wants_;
  std::vector<std::shared_ptr<GuardedRegion>> regions_;
};

/// Collects the guarded regions that end on this thread while the log lives. Logs may nest.
class GuardedRegionLog {
 public:
  GuardedRegionLog() : outer_(std::exchange(current(), this)) {}
  GuardedRegionLog(const GuardedRegionLog&) = delete;
  GuardedRegionLog& operator=(const GuardedRegionLog&) = delete;
  ~GuardedRegionLog() { current() = outer_; }

  static void add(const std::shared_ptr<GuardedRegion>& region) {
    for (GuardedRegionLog* log = current(); log != nullptr; log = log->outer_) {
      log->entries.push_back(region);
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

/// Throws the error for a write to the parameter `label` under a read-only guard.
[[noreturn]] inline void refuse_guarded_write(const std::string& label) {
  fail(label,
       " was written inside a read-only GatheredParameters guard. Give the guard a "
       "source rank to make it writable.");
}

}  // namespace zeroshard
