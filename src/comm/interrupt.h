#pragma once

#include <atomic>
#include <chrono>

namespace zeroshard {

/// Ctrl-C, in a program that learns of it only when the library returns, as a Python program does.
/// The library installs no signal handler, so a C++ program is never interrupted in this way.
class Interrupt {
 public:
  using Clock = std::chrono::steady_clock;

  /// A signal handler may call this.
  static void note() { latest_ = Clock::now(); }

  /// Whether a wait for other ranks that began at `began` must be given up. Such a wait has a
  /// second in which to end by itself, after which the program can still save a checkpoint.
  static bool ends_wait(Clock::time_point began) {
    const Clock::time_point latest = latest_;
    return latest > began && Clock::now() > latest + std::chrono::seconds(1);
  }

 private:
  static inline std::atomic<Clock::time_point> latest_;
};

}  // namespace zeroshard
