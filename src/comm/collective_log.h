#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "base/hash.h"

namespace zeroshard {

/// What one rank has asked of one group. Ranks that agree have the same rolling hash.
class CollectiveLog {
 public:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    uint64_t hash;  // Of this collective and of all before it.
    std::string label;
  };
  struct History {
    int64_t count = 0;
    std::deque<Entry> recent;

    int64_t first() const { return count - std::ssize(recent); }
    const Entry& at(int64_t index) const { return recent[index - first()]; }
  };
  /// The collective that the rank is waiting for, or else the last one that it waited for.
  struct Activity {
    std::string label;
    bool waiting = false;
    Clock::time_point since;

    Clock::duration waited() const { return waiting ? Clock::now() - since : Clock::duration(); }
  };

  CollectiveLog(std::string name, std::vector<int> members)
      : name_(std::move(name)), members_(std::move(members)) {}

  const std::string& name() const { return name_; }
  /// The job ranks in the group.
  const std::vector<int>& members() const { return members_; }

  uint64_t record(std::string label, int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    const uint64_t before = history_.recent.empty() ? 0 : history_.recent.back().hash;
    const uint64_t hash = hash_bytes(label, before + bytes);
    history_.recent.push_back({hash, std::move(label)});
    if (history_.recent.size() > kRemembered) history_.recent.pop_front();
    ++history_.count;
    return hash;
  }
  History history() const {
    const std::scoped_lock lock(mutex_);
    return history_;
  }
  int64_t count() const {
    const std::scoped_lock lock(mutex_);
    return history_.count;
  }

  void begin_wait(const std::string& label) {
    const std::scoped_lock lock(mutex_);
    activity_ = {label, true, Clock::now()};
  }
  void end_wait() {
    const std::scoped_lock lock(mutex_);
    activity_.waiting = false;
    activity_.since = Clock::now();
  }
  /// For a wait that a GPU's stream does while the host goes on, to block at some other place.
  void queue_wait(std::string label, std::function<bool()> is_over) {
    const std::scoped_lock lock(mutex_);
    forget_finished_waits();
    queued_.push_back({{std::move(label), true, Clock::now()}, std::move(is_over)});
  }
  bool has_queued_waits() const {
    const std::scoped_lock lock(mutex_);
    forget_finished_waits();
    return !queued_.empty();
  }
  Activity activity() const {
    const std::scoped_lock lock(mutex_);
    forget_finished_waits();
    return queued_.empty() ? activity_ : queued_.front().activity;
  }

 private:
  static constexpr size_t kRemembered = 512;
  struct QueuedWait {
    Activity activity;
    std::function<bool()> is_over;
  };

  void forget_finished_waits() const {
    while (!queued_.empty() && queued_.front().is_over()) {
      queued_.pop_front();
      if (!queued_.empty()) queued_.front().activity.since = Clock::now();
    }
  }

  std::string name_;
  std::vector<int> members_;
  mutable std::mutex mutex_;
  History history_;
  Activity activity_;
  mutable std::deque<QueuedWait> queued_;
};

}  // namespace zeroshard
