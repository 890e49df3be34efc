#include "simulator/wire.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>

namespace zeroshard::simulator {

// The memory holds a count of arrivals, and then two pieces for each member. Two are enough, since
// a member that has arrived at a round has finished reading the round before.

char* Wire::piece_of(int member) const {
  return memory_ + (1 + 2 * member + rounds_ % 2) * kPieceBytes;
}

bool Wire::exchange(std::span<const char> piece) {
  if (aborted_) return false;
  const uint32_t goal = ++rounds_ * size_;
  std::ranges::copy(piece, piece_of(rank_));
  auto& arrivals = *reinterpret_cast<std::atomic<uint32_t>*>(memory_);
  // std::atomic's own waits do not work between processes.
  if (++arrivals == goal) ::syscall(SYS_futex, &arrivals, FUTEX_WAKE, size_);
  for (uint32_t seen = arrivals; static_cast<int32_t>(seen - goal) < 0; seen = arrivals) {
    if (aborted_) return false;
    const timespec patience{.tv_nsec = 50'000'000};
    ::syscall(SYS_futex, &arrivals, FUTEX_WAIT, seen, &patience);
  }
  return true;
}

}  // namespace zeroshard::simulator
