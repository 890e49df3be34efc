#include "comm/heartbeat.h"

#include <fstream>
#include <thread>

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

Heartbeat::Heartbeat(WatchdogStore& store, int rank, int size, Silence::Clock::duration interval)
    : store_(store), rank_(rank), size_(size), watched_((rank + 1) % size), silence_(interval) {
  store.post_process();
  // If the store fails, the task just ends. The watchdog finds that failure by itself.
  std::packaged_task<void()> beat([&store, interval, stop = stop_.get_future()] {
    while (stop.wait_for(interval) == std::future_status::timeout) store.post_heartbeat();
  });
  stopped_ = beat.get_future();
  // The thread is never joined, because a call of the store blocks for ever if the link is cut.
  std::thread(std::move(beat)).detach();
}

void Heartbeat::stop() {
  stop_.set_value();
  stopped_.wait_for(std::chrono::seconds(1));
}

std::optional<int> Heartbeat::find_silent_rank() {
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
