#pragma once

#include <algorithm>
#include <chrono>
#include <optional>

#include "comm/watchdog_store.h"

namespace zeroshard {

/// Measures how long something has not answered. Time in which this process itself did not run, as
/// when the whole job is suspended, does not count.
class Silence {
 public:
  using Clock = std::chrono::steady_clock;

  /// `interval` is the usual time between two calls.
  explicit Silence(Clock::duration interval) : interval_(interval) {}

  void end() {
    length_ = {};
    last_call_ = Clock::now();
  }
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

/// Finds a rank that has died without a word. Each rank advances a counter in the store, and
/// watches the counter of the next rank that has not exited.
class Heartbeat {
 public:
  Heartbeat(WatchdogStore& bulletin, int rank, int size, Silence::Clock::duration interval)
      : store_(bulletin),
        rank_(rank),
        size_(size),
        watched_((rank + 1) % size),
        silence_(interval) {
    bulletin.post_process();
  }

  /// Call it once in every interval. Returns the watched rank if that has been silent for too long.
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
