#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/hash.h"

namespace zeroshard {

/// Records the collectives that this rank has started in one group, and the one that it is waiting
/// for. The watchdog compares the ranks' logs to explain a hang: ranks that made the same calls
/// have the same rolling hash. All methods are thread-safe.
class CollectiveLog {
 public:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    // A rolling hash of this collective and all earlier ones.
    uint64_t hash;
    std::string label;
  };
  /// The number of collectives so far, and the most recent entries. `first` and `at` use indices
  /// that count from the group's first collective.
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

  /// Appends a collective and returns the new rolling hash, which is the collective's signature.
  /// `bytes` is hashed with `identity`, so that calls of different sizes get different signatures.
  uint64_t record(std::string label, std::string_view identity, int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    const uint64_t before = history_.recent.empty() ? 0 : history_.recent.back().hash;
    const uint64_t hash = hash_bytes(identity, before + bytes);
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

  /// How long the waits from now on may last. The default is the job's timeout.
  void set_patience(std::optional<Clock::duration> patience) {
    const std::scoped_lock lock(mutex_);
    patience_ = patience;
  }
  std::optional<Clock::duration> patience() const {
    const std::scoped_lock lock(mutex_);
    return patience_;
  }

  /// `begin_wait` and `end_wait` surround a call that blocks the host thread.
  void begin_wait(const std::string& label) {
    const std::scoped_lock lock(mutex_);
    activity_ = {label, true, Clock::now()};
  }
  void end_wait() {
    const std::scoped_lock lock(mutex_);
    activity_.waiting = false;
    activity_.since = Clock::now();
  }
  /// Records that a GPU stream is waiting for a collective. The host thread continues and blocks
  /// only at a later synchronization, so the log polls `is_over` to learn when the wait has ended.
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
  /// Returns the oldest unfinished wait of a GPU stream if there is one, and otherwise the host
  /// thread's latest wait.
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
  std::optional<Clock::duration> patience_;
  mutable std::deque<QueuedWait> queued_;
};

}  // namespace zeroshard
