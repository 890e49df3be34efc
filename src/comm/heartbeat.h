#pragma once

#include <algorithm>
#include <chrono>
#include <future>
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
///
/// The counter has a thread of its own, which does nothing else. Any call of CUDA may block for as
/// long as the GPU waits for a late peer, and a rank that is only waiting must not look dead.
class Heartbeat {
 public:
  Heartbeat(WatchdogStore& store, int rank, int size, Silence::Clock::duration interval);

  /// Reads the watched rank's counter. Returns that rank if its counter has not changed for too
  /// long. Call this once in every interval.
  std::optional<int> find_silent_rank();
  /// Ends this rank's beats. Call this at most once.
  void stop();

 private:
  WatchdogStore& store_;
  int rank_;
  int size_;
  int watched_;
  int64_t watched_beats_ = 0;
  Silence silence_;
  std::promise<void> stop_;
  std::future<void> stopped_;
};

}  // namespace zeroshard
