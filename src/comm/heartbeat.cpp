#include "comm/heartbeat.h"

#include <fstream>

#include "base/fail.h"

namespace zeroshard {
namespace {

/// Returns true if a process on this host is stopped by a debugger or by SIGSTOP. A stopped rank is
/// treated as slow and not as dead.
bool is_stopped(int64_t process) {
  std::ifstream status(text("/proc/", process, "/status"));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("State:\tT") || line.starts_with("State:\tt")) return true;
  }
  return false;
}

}  // namespace

std::optional<int> Heartbeat::beat() {
  store_.post_heartbeat();
  const int64_t beats = store_.heartbeats_of(watched_);
  std::exchange(watched_beats_, beats) == beats ? silence_.lengthen() : silence_.end();
  if (!silence_.is_too_long()) return std::nullopt;
  if (store_.has_exited(watched_)) {
    while (watched_ != rank_ && store_.has_exited(watched_)) watched_ = (watched_ + 1) % size_;
  } else if (!is_stopped(store_.process_of(watched_))) {
    return watched_;
  }
  silence_.end();
  return std::nullopt;
}

}  // namespace zeroshard
