#include "comm/watchdog.h"

#include <cstdio>
#include <cstdlib>
#include <future>

#include "base/fail.h"
#include "base/notice.h"
#include "comm/interrupt.h"
#include "comm/run_within.h"

namespace zeroshard {
namespace {

using namespace std::chrono_literals;

// After the job fails, a rank that is busy or stuck in the user's code has this long to receive the
// error before the watchdog ends the process.
constexpr auto kGrace = 10s;
// A wait in another library is a deadlock if no rank has moved between two checks this far apart.
constexpr auto kDeadlockCheck = 15s;

std::function<bool()> after(CollectiveLog::Clock::duration duration) {
  return [deadline = CollectiveLog::Clock::now() + duration] {
    return CollectiveLog::Clock::now() > deadline;
  };
}

std::optional<std::string> first_difference(int rank, const CollectiveLog::History& mine, int peer,
                                            const CollectiveLog::History& theirs) {
  for (int64_t i = std::max(mine.first(), theirs.first()); i < std::min(mine.count, theirs.count);
       ++i) {
    if (mine.at(i).hash == theirs.at(i).hash) continue;
    return text(
        "the ranks diverged at or before collective ", i + 1, ": rank ", rank, " began \"",
        mine.at(i).label, "\" while rank ", peer, " began \"", theirs.at(i).label,
        "\". All ranks must make collective calls in the same order and with the same sizes.");
  }
  return std::nullopt;
}

}  // namespace

Watchdog::Watchdog(StorePtr store, const Environment& environment)
    : environment_(environment),
      interval_(100ms + 2ms * environment.size),
      store_(std::move(store), environment.rank, environment.size),
      heartbeat_(store_, environment.rank, environment.size, interval_),
      store_silence_(interval_),
      thread_([this] { run(); }) {}

void Watchdog::watch(std::shared_ptr<CollectiveLog> log, std::function<void()> abort) {
  const std::scoped_lock lock(mutex_);
  watched_.push_back({std::move(log), std::move(abort)});
}

std::vector<Watchdog::Watched*> Watchdog::watched() {
  const std::scoped_lock lock(mutex_);
  std::vector<Watched*> all;
  all.reserve(watched_.size());
  for (Watched& one : watched_) all.push_back(&one);
  return all;
}

void Watchdog::guard(CollectiveLog& log, const std::string& label,
                     const std::function<void()>& blocking) {
  log.begin_wait(label);
  try {
    blocking();
  } catch (const std::exception& error) {
    fail_job(text("rank ", environment_.rank, " could not finish \"", label, "\": ", error.what(),
                  ". Look in the other ranks' output for a crash, and check the network."),
             400ms);
  }
  log.end_wait();
  // Check for failure after the wait, because an aborted NCCL collective returns as if it had
  // succeeded.
  throw_if_failed();
}

void Watchdog::note_other_wait(std::string label, std::function<bool()> is_over) {
  auto wait = std::make_shared<OtherWait>(std::move(label), std::move(is_over),
                                          Clock::now() + kDeadlockCheck);
  const std::scoped_lock lock(mutex_);
  other_wait_.swap(wait);
}

std::shared_ptr<Watchdog::OtherWait> Watchdog::other_wait() {
  std::unique_lock lock(mutex_);
  std::shared_ptr<OtherWait> wait = other_wait_;
  lock.unlock();
  if (!wait || !wait->is_over()) return wait;
  lock.lock();
  if (other_wait_ == wait) other_wait_.reset();
  lock.unlock();
  return nullptr;
}

Watchdog::Verdict Watchdog::find_deadlock() {
  const std::shared_ptr<OtherWait> wait = other_wait();
  if (!wait || Clock::now() < wait->next_check) return std::nullopt;
  wait->next_check = Clock::now() + kDeadlockCheck;
  std::vector<std::string> activities;
  for (int rank = 0; rank < environment_.size; ++rank) {
    if (!activities.emplace_back(store_.activity_of(rank)).starts_with("waiting")) break;
  }
  const bool has_moved = std::exchange(wait->activities, activities) != activities;
  const auto ours = std::ranges::find_if(
      activities, [](const auto& each) { return each.starts_with("waiting for"); });
  if (has_moved || !activities.back().starts_with("waiting") || ours == activities.end() ||
      !activities[environment_.rank].starts_with("waiting in"))
    return std::nullopt;
  return text("rank ", environment_.rank, " is waiting in ", wait->label, " while rank ",
              ours - activities.begin(), " is ", *ours,
              ", which needs every rank. Make a collective call on all ranks, such as mesh.any, "
              "before any of them enters that call.");
}

void Watchdog::throw_if_failed() {
  if (!failed_) return;
  delivered_ = true;
  fail(verdict_);
}

void Watchdog::fail_job(const std::string& symptom, std::chrono::milliseconds patience) {
  complain_after(patience, symptom);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return failed_ || stopping_; });
  throw_if_failed();
  fail(symptom);
}

void Watchdog::complain_after(std::chrono::milliseconds patience, const std::string& complaint) {
  const std::scoped_lock lock(mutex_);
  if (!symptom_.empty()) return;
  symptom_ = complaint;
  symptom_due_ = Clock::now() + patience;
}

void Watchdog::withdraw(const std::string& complaint) {
  const std::scoped_lock lock(mutex_);
  if (symptom_ == complaint) symptom_.clear();
}

void Watchdog::leave() {
  for (const Watched* one : watched()) {
    while (!stopping_ && !failed_ && one->log->has_queued_waits()) std::this_thread::sleep_for(1ms);
  }
  {
    const std::scoped_lock lock(mutex_);
    if (stopping_.exchange(true)) return;
  }
  changed_.notify_all();
  thread_.join();
  heartbeat_.stop();
  if (failed_) return;
  const auto farewell = [this]() -> Verdict {
    for (const Watched* one : watched()) store_.post_history(*one->log);
    store_.post_activity(activity());
    store_.post_exit();
    // The store stops when the rank that serves it exits, so that rank waits for the others to exit
    // first.
    const bool serving = environment_.rank == 0 && !environment_.launcher_hosts_store;
    for (; serving && !store_.all_have_exited(); std::this_thread::sleep_for(5ms)) {
      if (const Verdict verdict = store_.verdict()) return store_.agree_on(*verdict);
    }
    return std::nullopt;
  };
  with_store(farewell, after(kGrace));
}

bool Watchdog::pause(Clock::duration duration) {
  std::unique_lock lock(mutex_);
  return !changed_.wait_for(lock, duration, [&] { return stopping_.load(); });
}

// `work` runs on a separate thread, because calls to the store block forever if the network link is
// cut.
Watchdog::Verdict Watchdog::with_store(std::function<Verdict()> work,
                                       const std::function<bool()>& gives_up) {
  if (store_lost_) return std::nullopt;
  std::packaged_task<Verdict()> task(std::move(work));
  std::future<Verdict> result = task.get_future();
  std::thread worker(std::move(task));
  while (!store_lost_ && result.wait_for(2s) == std::future_status::timeout) {
    store_lost_ = gives_up();
  }
  if (store_lost_) {
    worker.detach();
    return std::nullopt;
  }
  worker.join();
  try {
    return result.get();
  } catch (const c10::Error&) {
    store_lost_ = true;
    return std::nullopt;
  }
}

void Watchdog::run() {
  for (int64_t tick = 1; pause(interval_); ++tick) {
    const auto timed_out = after(environment_.timeout);
    const auto gives_up = [&] {
      store_silence_.lengthen();
      return stopping_ || timed_out() || local_complaint();
    };
    Verdict verdict = with_store([this, tick] { return consult_store(tick % 10 == 0); }, gives_up);
    store_lost_ ? store_silence_.lengthen() : store_silence_.end();
    if (!verdict) verdict = local_complaint();
    if (!verdict && timed_out() && store_lost_) {
      verdict = text("rank ", environment_.rank, " has heard nothing from the job for ",
                     environment_.timeout.count() / 1000, " s.");
    }
    if (verdict) return enforce(publish(*verdict));
  }
}

Watchdog::Verdict Watchdog::consult_store(bool thorough) {
  store_.post_activity(activity());
  if (Verdict verdict = store_.verdict()) return verdict;
  if (const auto silent = heartbeat_.find_silent_rank(); silent && requires_heartbeats()) {
    return text("rank ", *silent, " has stopped answering rank ", environment_.rank,
                ". It was killed, crashed or lost its link. Look in its output, and in its host's "
                "log for the out-of-memory killer.");
  }
  {
    const std::scoped_lock lock(mutex_);
    thorough = thorough || !symptom_.empty();
  }
  for (Watched* one : watched()) {
    if (Verdict verdict = diagnose(*one, thorough)) return verdict;
  }
  return find_deadlock();
}

Watchdog::Verdict Watchdog::diagnose(Watched& watched, bool thorough) {
  const CollectiveLog& log = *watched.log;
  const int64_t count = log.count();
  if (std::exchange(watched.seen, count) != count || count == 0) return std::nullopt;
  if (!thorough && log.activity().waited() < 50ms) return std::nullopt;
  store_.post_history(log);

  // Compare this rank's log only with the next member's. If any two members differ, then so do two
  // neighbours in the ring.
  const std::vector<int>& members = log.members();
  const auto next = std::ranges::find(members, environment_.rank) + 1;
  const int peer = next == members.end() ? members.front() : *next;
  const bool exited = store_.has_exited(peer);
  const CollectiveLog::History mine = log.history();
  const CollectiveLog::History theirs = store_.history_of(log, peer);
  if (auto difference = first_difference(environment_.rank, mine, peer, theirs)) return difference;
  if (exited && theirs.count < mine.count) {
    return text("rank ", peer, " exited, but rank ", environment_.rank, " needs it for \"",
                mine.at(std::max(theirs.count, mine.first())).label,
                "\". Look in the output of rank ", peer,
                " for an error, and check that every rank makes this call.");
  }
  return std::nullopt;
}

Watchdog::Verdict Watchdog::local_complaint() {
  for (const Watched* one : watched()) {
    const CollectiveLog::Activity activity = one->log->activity();
    // Fail a long wait early if the store is silent too. Heartbeats pass through the store, so
    // without the store no rank's death would be noticed.
    if (requires_heartbeats() && store_silence_.is_too_long() &&
        activity.waited() >= store_silence_.limit()) {
      return text("rank ", environment_.rank, " cannot finish \"", activity.label,
                  "\", and the job's store has stopped answering.");
    }
    if (activity.waiting && Interrupt::ends_wait(activity.since)) {
      return text("rank ", environment_.rank, " was interrupted while it waited for \"",
                  activity.label, "\".");
    }
    const auto limit =
        std::max<Clock::duration>(environment_.timeout, one->log->patience().value_or(0s));
    if (activity.waited() < limit) continue;
    return text("rank ", environment_.rank, " waited ", limit / 1s, " s for \"", activity.label,
                "\". Look at any rank that was not waiting, and check "
                "the network. If it is only slow, raise ZEROSHARD_TIMEOUT.");
  }
  const std::scoped_lock lock(mutex_);
  if (!symptom_.empty() && Clock::now() >= symptom_due_) return symptom_;
  return std::nullopt;
}

std::string Watchdog::activity() {
  CollectiveLog::Activity latest;
  for (const Watched* one : watched()) {
    CollectiveLog::Activity activity = one->log->activity();
    if (activity.since > latest.since) latest = std::move(activity);
  }
  if (const auto other = other_wait(); other && !latest.waiting)
    return "waiting in " + other->label;
  if (latest.label.empty()) return "busy before its first collective";
  return text(latest.waiting ? "waiting for \"" : "busy after \"", latest.label, "\"");
}

std::string Watchdog::publish(const std::string& verdict) {
  const auto agree = [this, verdict] {
    store_.post_activity(activity());
    return Verdict(store_.agree_on(verdict));
  };
  if (Verdict agreed = with_store(agree, after(5s + 16ms * environment_.size))) return *agreed;
  return text(verdict, "\nRank ", environment_.rank, " was ", activity(),
              ", and has lost its link to ",
              environment_.launcher_hosts_store ? "the launcher" : "rank 0", " at ",
              environment_.master_address, ":", environment_.master_port,
              ". Check that process, and the network.");
}

void Watchdog::enforce(const std::string& verdict) {
  {
    const std::scoped_lock lock(mutex_);
    verdict_ = verdict;
    failed_ = true;
  }
  changed_.notify_all();
  std::vector<std::function<void()>> aborts;
  for (const Watched* one : watched()) aborts.push_back(one->abort);
  run_within(kGrace, std::move(aborts));
  const bool outlived_grace = pause(kGrace);
  if (delivered_) return;
  print_notice(verdict);
  if (!outlived_grace) std::fflush(nullptr);
  // NCCL may have given this rank garbage and no error, so the rank must not exit with 0.
  if (outlived_grace || uses_nccl_) std::_Exit(EXIT_FAILURE);
}

}  // namespace zeroshard
