#pragma once

#include <algorithm>
#include <chrono>
#include <optional>

#include "comm/watchdog_store.h"

namespace zeroshard {

/// Measures how long a rank or the store has gone without answering. A long gap between calls
/// counts only in part, because it means that this process was not running either, as when the
/// whole job is suspended.
class Silence {
 public:
  using Clock = std::chrono::steady_clock;

  /// `interval` is the usual time between two calls to `end` or `lengthen`.
  explicit Silence(Clock::duration interval) : interval_(interval) {}

  /// Records an answer, which resets the silence to zero.
  void end() {
    length_ = {};
    last_call_ = Clock::now();
  }
  /// Records that there has been no answer since the last call.
  void lengthen() {
    const Clock::time_point before = std::exchange(last_call_, Clock::now());
    length_ += std::min(last_call_ - before, interval_ + std::chrono::seconds(2));
  }
  Clock::duration limit() const { return std::chrono::seconds(10) + 2 * interval_; }
  bool is_too_long() const { return length_ >= limit(); }

 private:
  Clock::duration interval_;
  Clock::duration length_{};
  Clock::time_point last_call_ = Clock::now();
};

/// Detects a rank that has died without reporting an error. Each rank increments its own counter in
/// the store, and watches the counter of the next rank that has not exited.
class Heartbeat {
 public:
  Heartbeat(WatchdogStore& store, int rank, int size, Silence::Clock::duration interval)
      : store_(store), rank_(rank), size_(size), watched_((rank + 1) % size), silence_(interval) {
    store.post_process();
  }

  /// Increments this rank's counter and reads the watched rank's. Returns the watched rank if its
  /// counter has not changed for too long. Call this once in every interval.
  std::optional<int> beat();

 private:
  WatchdogStore& store_;
  int rank_;
  int size_;
  int watched_;
  int64_t watched_beats_ = 0;
  Silence silence_;
};

}  // namespace zeroshard
