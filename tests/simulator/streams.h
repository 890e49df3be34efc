#pragma once

// A kernel runs at once, on the thread that launches it. Streams and events only keep the order
// that a GPU would guarantee, as vector clocks. Every use of memory is checked against that order,
// so a missing wait is found on every run, however the threads happen to be timed.

#include <string>

#include <c10/core/Stream.h>
#include <c10/util/SmallVector.h>

namespace zeroshard::simulator {

/// A point in the order: for each stream, how many of its launches are certain to have finished.
class Clock {
 public:
  int64_t at(c10::Stream stream) const;
  /// Makes this clock cover the first `count` launches of `stream`.
  void raise(c10::Stream stream, int64_t count);
  void join(const Clock& other);
  bool covers(const Clock& other) const;

 private:
  c10::SmallVector<std::pair<c10::Stream, int64_t>, 6> counts_;
};

/// A kernel, copy or collective. Its clock covers the launch and all that is ordered before it.
struct Launch {
  int64_t number() const { return clock.at(stream); }

  std::string name;
  c10::Stream stream;
  Clock clock;
};

std::string describe(c10::Stream stream);

/// Like the current device, the current streams belong to a thread.
c10::Stream current_stream(c10::Device device);
void set_current_stream(c10::Stream stream);
c10::Stream pooled_stream(c10::Device device, bool high_priority);

/// What the host has waited for. All threads share this clock.
Clock host_clock();
/// What the next launch on `stream` would come after.
Clock clock_of(c10::Stream stream);

/// Returns when the caller may run the kernel: the collectives before it have delivered their data.
Launch launch_kernel(std::string name, c10::Stream stream);

/// Collectives are the only work that really runs later, since they wait for other processes.
Launch begin_collective(std::string name, c10::Stream stream);
void end_collective(const Launch& launch);
bool collectives_have_ended(const Clock& clock);
/// Blocks the thread, but unlike `block_host` gives the program no guarantee of order.
void await_collectives(const Clock& clock);

void block_stream(c10::Stream stream, const Clock& until);
void block_host(const Clock& until);
void synchronize_device(c10::Device device);

}  // namespace zeroshard::simulator
