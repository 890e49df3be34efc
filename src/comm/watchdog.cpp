#include "comm/watchdog.h"

#include <cstdlib>
#include <iostream>

#include "base/fail.h"
#include "base/json.h"

namespace zeroshard {
namespace {

using namespace std::chrono_literals;

constexpr const char* kVerdictKey = "verdict";
// How long a rank that is busy or stuck in the user's code outlives a failed job.
constexpr auto kGrace = 10s;

std::string history_key(const Ledger& ledger, int rank) {
  return text("history/", ledger.name(), "/", rank);
}
std::string left_key(int rank) { return text("left/", rank); }

std::string last_act(const Ledger::History& history) {
  return history.recent.empty() ? "before its first collective"
                                : text("after \"", history.recent.back().label, "\"");
}

std::optional<std::string> first_difference(int rank, const Ledger::History& mine, int peer,
                                            const Ledger::History& theirs) {
  for (int64_t i = std::max(mine.first(), theirs.first()); i < std::min(mine.count, theirs.count);
       ++i) {
    if (mine.at(i).hash == theirs.at(i).hash) continue;
    return text("the ranks diverged at or before collective ", i + 1, ": rank ", rank, " began \"",
                mine.at(i).label, "\" while rank ", peer, " began \"", theirs.at(i).label,
                "\". All ranks must make collective calls, and use sharded parameters, in the same "
                "order and with the same sizes. Put code that differs by rank inside a "
                "zs::GatheredParameters guard.");
  }
  return std::nullopt;
}

}  // namespace

Watchdog::Watchdog(StorePtr store, Environment environment)
    : store_(std::move(store)), environment_(std::move(environment)), thread_([this] { run(); }) {}

Watchdog::~Watchdog() { leave(); }

void Watchdog::watch(std::shared_ptr<Ledger> ledger, std::function<void()> abort) {
  const std::scoped_lock lock(mutex_);
  watched_.push_back({std::move(ledger), std::move(abort)});
}

std::vector<Watchdog::Watched*> Watchdog::watched() {
  const std::scoped_lock lock(mutex_);
  std::vector<Watched*> all;
  all.reserve(watched_.size());
  for (Watched& one : watched_) all.push_back(&one);
  return all;
}

void Watchdog::throw_if_failed() {
  if (!failed_) return;
  delivered_ = true;
  fail(verdict_);
}

void Watchdog::fail_job(const std::string& symptom, std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  if (symptom_.empty()) {
    symptom_ = symptom;
    symptom_due_ = Clock::now() + patience;
  }
  changed_.wait(lock, [&] { return failed_ || stopping_; });
  throw_if_failed();
  fail(symptom);
}

void Watchdog::leave() {
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(stopping_, true)) return;
  }
  changed_.notify_all();
  thread_.join();
  if (!store_ || failed_) return;
  try {
    for (Watched* one : watched()) post(*one);
    store_->set(left_key(environment_.rank), "");
    store_->add("left", 1);
    // The store dies with the rank that serves it, so that rank lets the others finish first.
    const bool serving = environment_.rank == 0 && !environment_.launcher_hosts_store;
    const auto deadline = Clock::now() + kGrace;
    while (serving && store_->add("left", 0) < environment_.size && Clock::now() < deadline) {
      if (store_->check({kVerdictKey})) {
        publish(store_->get_to_str(kVerdictKey));
        return;
      }
      std::this_thread::sleep_for(5ms);
    }
  } catch (const c10::Error&) {
    store_.reset();  // Nobody is left to tell.
  }
}

bool Watchdog::pause(Clock::duration duration) {
  std::unique_lock lock(mutex_);
  return !changed_.wait_for(lock, duration, [&] { return stopping_; });
}

void Watchdog::run() {
  const auto interval = 100ms + 2ms * environment_.size;
  for (int64_t tick = 1; pause(interval); ++tick) {
    std::optional<std::string> verdict;
    try {
      if (store_) verdict = consult_store(tick % 10 == 0);
    } catch (const c10::Error&) {
      store_.reset();
    }
    if (!verdict) verdict = local_complaint();
    if (verdict) return enforce(publish(*verdict));
  }
}

std::optional<std::string> Watchdog::consult_store(bool thorough) {
  if (store_->check({kVerdictKey})) return store_->get_to_str(kVerdictKey);
  {
    const std::scoped_lock lock(mutex_);
    thorough = thorough || !symptom_.empty();
  }
  for (Watched* one : watched()) {
    if (auto verdict = diagnose(*one, thorough)) return verdict;
  }
  return std::nullopt;
}

std::optional<std::string> Watchdog::diagnose(Watched& watched, bool thorough) {
  const Ledger& ledger = *watched.ledger;
  const int64_t count = ledger.count();
  if (std::exchange(watched.seen, count) != count || count == 0) return std::nullopt;
  if (!thorough && ledger.waited() < 50ms) return std::nullopt;
  post(watched);

  // If any two members differ, then so do two neighbours in the ring.
  const std::vector<int>& members = ledger.members();
  const auto next = std::ranges::find(members, environment_.rank) + 1;
  const int peer = next == members.end() ? members.front() : *next;
  const bool left = store_->check({left_key(peer)});
  const Ledger::History mine = ledger.history();
  const Ledger::History theirs = fetch(ledger, peer);
  if (auto difference = first_difference(environment_.rank, mine, peer, theirs)) return difference;
  if (left && theirs.count < mine.count) {
    return text("rank ", peer, " exited ", last_act(theirs), ", but rank ", environment_.rank,
                " needs it for \"", mine.at(std::max(theirs.count, mine.first())).label,
                "\". Look in the output of rank ", peer,
                " for an error, and check that every rank makes this call.");
  }
  return std::nullopt;
}

std::optional<std::string> Watchdog::local_complaint() {
  for (const Watched* one : watched()) {
    if (one->ledger->waited() < environment_.timeout) continue;
    return text("rank ", environment_.rank, " waited ", environment_.timeout.count() / 1000,
                " s for \"", one->ledger->history().recent.back().label, "\". ",
                whereabouts(*one->ledger), " If it is only slow, raise ZEROSHARD_TIMEOUT.");
  }
  const std::scoped_lock lock(mutex_);
  if (!symptom_.empty() && Clock::now() >= symptom_due_) return symptom_;
  return std::nullopt;
}

std::string Watchdog::whereabouts(const Ledger& ledger) {
  std::vector<std::string> behind;
  try {
    for (const int rank : ledger.members()) {
      if (!store_) break;
      const Ledger::History theirs = fetch(ledger, rank);
      if (rank != environment_.rank && theirs.count < ledger.count()) {
        behind.push_back(text("rank ", rank, " was last seen ", last_act(theirs)));
      }
    }
  } catch (const c10::Error&) {
    store_.reset();
  }
  if (!store_) return text("It has lost its link to the job at ", environment_.master_address, ".");
  if (behind.empty()) return "Every rank reached that point, so check the network between them.";
  return text("Not there yet: ", listing(behind), ".");
}

void Watchdog::post(Watched& watched) {
  if (watched.posted == watched.ledger->count()) return;
  const Ledger::History history = watched.ledger->history();
  json::array recent;
  for (const auto& [hash, label] : history.recent) recent.push_back(json::array{hash, label});
  store_->set(history_key(*watched.ledger, environment_.rank),
              json::serialize(json::object{{"count", history.count}, {"recent", recent}}));
  watched.posted = history.count;
}

Ledger::History Watchdog::fetch(const Ledger& ledger, int rank) {
  const std::string key = history_key(ledger, rank);
  if (!store_->check({key})) return {};
  json::parse_options options;
  options.allow_invalid_utf8 = true;  // Labels hold parameter names and paths.
  const json::value posted = json::parse(store_->get_to_str(key), {}, options);
  Ledger::History history{.count = posted.at("count").as_int64(), .recent = {}};
  for (const json::value& entry : posted.at("recent").as_array()) {
    history.recent.push_back(
        {entry.at(0).to_number<uint64_t>(), std::string(entry.at(1).as_string())});
  }
  return history;
}

std::string Watchdog::publish(const std::string& verdict) {
  std::string first = verdict;
  try {
    if (!store_) return first;
    first = store_->compareSet(kVerdictKey, "", verdict);
    // Whoever exits first may take the store or the launcher down, so let all read it first.
    store_->add("informed", 1);
    const auto deadline = Clock::now() + 1s;
    while (store_->add("informed", 0) < environment_.size && Clock::now() < deadline) {
      std::this_thread::sleep_for(5ms);
    }
  } catch (const c10::Error&) {
    store_.reset();
  }
  return first;
}

void Watchdog::enforce(const std::string& verdict) {
  {
    const std::scoped_lock lock(mutex_);
    verdict_ = verdict;
    failed_ = true;
  }
  changed_.notify_all();
  for (const Watched* one : watched()) one->abort();
  const bool outlived_grace = pause(kGrace);
  if (delivered_) return;
  std::cerr << "zeroshard: " << verdict << '\n';
  if (outlived_grace) std::_Exit(EXIT_FAILURE);
}

}  // namespace zeroshard
