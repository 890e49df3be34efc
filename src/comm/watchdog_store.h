#pragma once

#include <map>

#include "comm/collective_log.h"
#include "comm/store.h"

namespace zeroshard {

/// What the ranks' watchdogs tell each other through the store. Calls throw c10::Error if the store
/// has gone, and block if the link to it is cut.
class WatchdogStore {
 public:
  WatchdogStore(StorePtr store, int rank, int size)
      : store_(std::move(store)), rank_(rank), size_(size) {}

  void post_history(const CollectiveLog& log);
  CollectiveLog::History history_of(const CollectiveLog& log, int rank);
  /// `activity` completes "rank 3 was ...".
  void post_activity(const std::string& activity);

  void post_heartbeat();
  int64_t heartbeats_of(int rank);
  void post_process();
  /// The rank's process ID on its host, or 0 if the rank has not posted it.
  int64_t process_of(int rank);

  void post_exit();
  bool has_exited(int rank);
  bool all_have_exited();

  std::optional<std::string> verdict();
  /// Posts `verdict` unless a rank was earlier. Returns the one that stands, followed by what each
  /// rank was doing.
  std::string agree_on(const std::string& verdict);

 private:
  std::string roll_call();

  StorePtr store_;
  int rank_;
  int size_;
  std::map<std::string, int64_t> posted_counts_;
  std::string posted_activity_;
};

}  // namespace zeroshard
