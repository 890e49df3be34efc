#pragma once

#include <chrono>

#include "device/streams.h"

namespace zeroshard {

/// Adds up the time that one engine spends on gathers, reductions and updates. On a GPU, reading
/// the clock waits for the current stream, so a stopwatch that is not `running` never reads it.
class Stopwatch {
 public:
  using Clock = std::chrono::steady_clock;

  /// Adds the section's lifetime to one of the totals. A section inside another section adds
  /// nothing, and neither does one with a null stopwatch.
  class Section {
   public:
    Section(Stopwatch* watch, double Stopwatch::* total) : total_(total) {
      if (watch == nullptr || !watch->running || std::exchange(watch->in_section_, true)) return;
      watch_ = watch;
      began_ = watch->now();
    }
    Section(const Section&) = delete;
    Section& operator=(const Section&) = delete;
    ~Section() {
      if (watch_ == nullptr) return;
      watch_->in_section_ = false;
      try {
        watch_->*total_ += std::chrono::duration<double>(watch_->now() - began_).count();
      } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the next call throws too.
      }
    }

   private:
    Stopwatch* watch_ = nullptr;
    double Stopwatch::* total_;
    Clock::time_point began_;
  };

  explicit Stopwatch(c10::Device device) : device_(device) {}

  Clock::time_point now() const {
    Fence(device_).block_host();
    return Clock::now();
  }

  bool running = false;
  double gathering = 0;
  double reducing = 0;
  double updating = 0;

 private:
  c10::Device device_;
  bool in_section_ = false;
};

}  // namespace zeroshard
