#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <thread>

#include "comm/heartbeat.h"

namespace zeroshard {

/// A background thread that turns a distributed hang into an error that explains the cause. When a
/// rank stops making progress, its watchdog posts the rank's collective logs to the store and
/// compares them with the next rank's. The first watchdog to find a problem posts an error message,
/// called the verdict. Every rank then aborts its collectives and throws the verdict. A failed job
/// cannot recover. A watchdog lives until the process exits.
class Watchdog {
 public:
  Watchdog(StorePtr store, const Environment& environment);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// Starts monitoring a group's log. If the job fails, the watchdog calls `abort` to interrupt the
  /// group's collectives.
  void watch(std::shared_ptr<CollectiveLog> log, std::function<void()> abort);
  /// Runs a call that blocks on other ranks, and records the wait in `log`, which must have been
  /// passed to `watch`. If the call throws, the whole job fails.
  void guard(CollectiveLog& log, const std::string& label, const std::function<void()>& blocking);
  /// Tells the watchdog that the job uses NCCL, which reports neither a peer's death nor a failed
  /// call. The watchdog then always requires heartbeats, and makes the process exit with an error
  /// if the job failed but the verdict was never thrown.
  void expect_nccl() { uses_nccl_ = true; }
  /// Between these two calls, which may be nested, a rank whose heartbeat stops fails the job, as
  /// it always does with NCCL. Use them around waits in the store, which a peer's death would not
  /// interrupt.
  void begin_requiring_heartbeats() { ++heartbeats_required_; }
  void end_requiring_heartbeats() { --heartbeats_required_; }
  /// Notes that this rank has begun a call of another library, and may be waiting in it until
  /// `is_over`. If it stays there while no rank can go on, the job fails.
  void note_other_wait(std::string label, std::function<bool()> is_over);
  /// Throws the verdict if the job has failed.
  void throw_if_failed();
  /// Fails the job and throws. The watchdogs have `patience` to find the underlying cause. If they
  /// find none, `symptom` becomes the verdict.
  [[noreturn]] void fail_job(const std::string& symptom, std::chrono::milliseconds patience);
  /// Fails the job with `complaint` once `patience` has passed, unless that has been withdrawn.
  void complain_after(std::chrono::milliseconds patience, const std::string& complaint);
  void withdraw(const std::string& complaint);
  /// Waits for the collectives that are still running on the GPU, stops the watchdog's thread, and
  /// tells the other ranks that this rank is exiting.
  void leave();

 private:
  using Clock = CollectiveLog::Clock;
  using Verdict = std::optional<std::string>;
  struct Watched {
    std::shared_ptr<CollectiveLog> log;
    std::function<void()> abort;
    // The log's count of collectives at the previous check.
    int64_t seen = 0;
  };

  struct OtherWait {
    std::string label;
    std::function<bool()> is_over;
    Clock::time_point next_check;
    std::vector<std::string> activities;  // Of all ranks, at the last check.
  };

  void run();
  /// The call of another library that this rank may be waiting in, or null.
  std::shared_ptr<OtherWait> other_wait();
  Verdict find_deadlock();
  /// Sleeps for `duration`. Returns false, without finishing the sleep, if the watchdog is
  /// stopping.
  bool pause(Clock::duration duration);
  /// Runs `work`, which uses the store, and polls `gives_up` while `work` is blocked. If the store
  /// fails or `gives_up` returns true, the store counts as lost and this and all later calls return
  /// nullopt.
  Verdict with_store(std::function<Verdict()> work, const std::function<bool()>& gives_up);
  /// Looks in the store for another rank's verdict, a stopped heartbeat or a difference in the
  /// logs.
  Verdict consult_store(bool thorough);
  /// Compares a log that has not grown since the previous check with the next member's log. Unless
  /// `thorough` is set, the comparison is made only if this rank has been waiting for a collective.
  Verdict diagnose(Watched& watched, bool thorough);
  /// Looks for the failures that this rank can detect without the store: a wait that has lasted too
  /// long, or a symptom from `fail_job` whose patience has run out.
  Verdict local_complaint();
  bool requires_heartbeats() const { return uses_nccl_ || heartbeats_required_ > 0; }
  std::string activity();
  /// Shares a verdict with the other ranks, and returns the message that this rank should throw.
  std::string publish(const std::string& verdict);
  /// Marks the job as failed and aborts its collectives. If no thread throws the verdict within a
  /// grace period, prints the verdict and ends the process.
  void enforce(const std::string& verdict);
  std::vector<Watched*> watched();

  Environment environment_;
  Clock::duration interval_;
  WatchdogStore store_;
  Heartbeat heartbeat_;
  Silence store_silence_;
  std::atomic<int> heartbeats_required_ = 0;
  std::atomic<bool> uses_nccl_ = false;
  bool store_lost_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Watched> watched_;
  std::shared_ptr<OtherWait> other_wait_;
  std::string symptom_;
  Clock::time_point symptom_due_;
  std::string verdict_;
  std::atomic<bool> failed_ = false;
  // True once the verdict has been thrown to a caller.
  std::atomic<bool> delivered_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace zeroshard
