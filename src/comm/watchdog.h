#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <thread>

#include "comm/heartbeat.h"

namespace zeroshard {

/// A thread that turns a hang into an explanation. When a rank stops making progress it posts its
/// logs and reads its neighbour's. The first rank to see a fault posts a verdict, and every rank
/// then aborts its collectives and throws that verdict. A failed job stays failed. A watchdog lives
/// until the process exits.
class Watchdog {
 public:
  Watchdog(StorePtr store, const Environment& environment);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  void watch(std::shared_ptr<CollectiveLog> log, std::function<void()> abort);
  /// Runs a call that blocks on other ranks, as a wait in a watched log. An error fails the job.
  void guard(CollectiveLog& log, const std::string& label, const std::function<void()>& blocking);
  /// NCCL reports neither a peer's death nor a call that went wrong, so the watchdog does both.
  void expect_nccl() { uses_nccl_ = true; }
  /// Between these calls, which nest, a rank with no heartbeat fails the job, as it always does
  /// under NCCL. They are for waits in the store, which a peer's death would not end.
  void begin_requiring_heartbeats() { ++heartbeats_required_; }
  void end_requiring_heartbeats() { --heartbeats_required_; }
  void throw_if_failed();
  /// Fails the job. Throws the verdict on the cause if one is soon found, and else the symptom.
  [[noreturn]] void fail_job(const std::string& symptom, std::chrono::milliseconds patience);
  /// Waits for the collectives that a GPU has yet to finish, tells the other ranks that this one is
  /// exiting, and stops.
  void leave();

 private:
  using Clock = CollectiveLog::Clock;
  using Verdict = std::optional<std::string>;
  struct Watched {
    std::shared_ptr<CollectiveLog> log;
    std::function<void()> abort;
    int64_t seen = 0;
  };

  void run();
  bool pause(Clock::duration duration);
  Verdict with_store(std::function<Verdict()> work, const std::function<bool()>& gives_up);
  Verdict consult_store(bool thorough);
  Verdict diagnose(Watched& watched, bool thorough);
  Verdict local_complaint();
  bool requires_heartbeats() const { return uses_nccl_ || heartbeats_required_ > 0; }
  std::string activity();
  std::string publish(const std::string& verdict);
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
  std::string symptom_;
  Clock::time_point symptom_due_;
  std::string verdict_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> delivered_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace zeroshard
