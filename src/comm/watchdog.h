#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <thread>

#include "comm/ledger.h"
#include "comm/store.h"

namespace zeroshard {

/// A thread that turns a hang into an explanation. When a rank stops making progress it posts its
/// ledgers to the store and reads its neighbour's. The first rank to see a fault posts a verdict,
/// and every rank then aborts its collectives and throws that verdict. A failed job stays failed.
class Watchdog {
 public:
  Watchdog(StorePtr store, Environment environment);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  void watch(std::shared_ptr<Ledger> ledger, std::function<void()> abort);
  void throw_if_failed();
  /// Fails the job. Throws the verdict on the cause if one is soon found, and else the symptom.
  [[noreturn]] void fail_job(const std::string& symptom, std::chrono::milliseconds patience);
  /// Tells the other ranks that this one is exiting, and stops.
  void leave();

 private:
  using Clock = Ledger::Clock;
  struct Watched {
    std::shared_ptr<Ledger> ledger;
    std::function<void()> abort;
    int64_t seen = 0;
    int64_t posted = 0;
  };

  void run();
  bool pause(Clock::duration duration);
  std::optional<std::string> diagnose(Watched& watched, bool thorough);
  std::optional<std::string> consult_store(bool thorough);
  std::optional<std::string> local_complaint();
  std::string whereabouts(const Ledger& ledger);
  void post(Watched& watched);
  Ledger::History fetch(const Ledger& ledger, int rank);
  std::string publish(const std::string& verdict);
  void enforce(const std::string& verdict);
  std::vector<Watched*> watched();

  StorePtr store_;  // Null once the connection is lost.
  Environment environment_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Watched> watched_;
  std::string symptom_;
  Clock::time_point symptom_due_;
  std::string verdict_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> delivered_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace zeroshard
