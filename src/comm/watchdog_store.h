#pragma once

#include <map>

#include "comm/collective_log.h"
#include "comm/store.h"

namespace zeroshard {

/// The messages that the ranks' watchdogs exchange through the job's store. Each `post_` method
/// writes this rank's value, and the other methods read what any rank has posted. Calls throw
/// c10::Error if the store has shut down, and block if the network link to the store is cut.
class WatchdogStore {
 public:
  WatchdogStore(StorePtr store, int rank, int size)
      : store_(std::move(store)), rank_(rank), size_(size) {}

  void post_history(const CollectiveLog& log);
  CollectiveLog::History history_of(const CollectiveLog& log, int rank);
  /// Posts what this rank is doing, as a phrase that completes "rank 3 was ...".
  void post_activity(const std::string& activity);
  std::string activity_of(int rank);

  void post_heartbeat();
  int64_t heartbeats_of(int rank);
  void post_process();
  /// Returns the rank's process ID on its host, or 0 if the rank has not posted it.
  int64_t process_of(int rank);

  void post_exit();
  bool has_exited(int rank);
  bool all_have_exited();

  /// Returns the message with which some rank has failed the job, if there is one.
  std::optional<std::string> verdict();
  /// Posts `verdict` unless another rank has already posted one. Returns the first verdict that was
  /// posted, followed by a report of what each rank was doing.
  std::string agree_on(const std::string& verdict);

 private:
  /// Returns the report of what each rank was doing, with the ranks grouped by state.
  std::string roll_call();

  StorePtr store_;
  int rank_;
  int size_;
  std::map<std::string, int64_t> posted_counts_;
  std::string posted_activity_;
};

}  // namespace zeroshard
