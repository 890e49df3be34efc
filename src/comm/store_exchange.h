#pragma once

#include <atomic>

#include "comm/store.h"

namespace zeroshard {

class Watchdog;

/// What one rank tells the others about a piece of work.
struct Report {
  bool failed = false;
  std::string message;    // The result, or else the error.
  bool collects = false;  // Whether this rank needs the other ranks' results.
};

/// What a rank learns from the reports of all members.
struct Reports {
  /// The index and the error of a member that failed, if any did. All members learn the same one.
  std::optional<std::pair<int, std::string>> failure;
  /// Every member's result, if this rank collects and no member failed.
  std::vector<std::string> messages;
};

/// Meetings of ranks through the job's store. They need no process group, so any thread may hold
/// one. Each needs a `key` that has not been used before. A member makes a fixed number of
/// requests, apart from polling, so the store's load grows linearly with the ranks.
class StoreExchange {
 public:
  /// This rank's use of the store through this class.
  struct Traffic {
    std::atomic<int64_t> requests = 0;     // Without the polls.
    std::atomic<int64_t> value_bytes = 0;  // Sent and received.
  };

  /// `watchdog` is null in a job of one rank.
  StoreExchange(StorePtr store, const Environment& environment, Watchdog* watchdog)
      : store_(std::move(store)), environment_(environment), watchdog_(watchdog) {}

  /// Waits until all members have made this call. `what` completes "waited for rank 3 to ..." in
  /// the timeout error. Ctrl-C ends only an `interruptible` wait, so that a background save goes
  /// on.
  void barrier(const std::vector<int>& members, const std::string& key, const std::string& what,
               bool interruptible);
  /// Waits until all members have given their reports.
  Reports report(const std::vector<int>& members, const std::string& key, const Report& own);

  const Traffic& traffic() const { return traffic_; }

 private:
  /// Returns the store, for one request that sends `sent` as its value.
  c10d::Store& request(std::string_view sent = "");
  std::string get(const std::string& key);

  StorePtr store_;
  const Environment& environment_;
  Watchdog* watchdog_;
  Traffic traffic_;
};

}  // namespace zeroshard
