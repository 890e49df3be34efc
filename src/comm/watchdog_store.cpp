#include "comm/watchdog_store.h"

#include <unistd.h>

#include <thread>

#include "base/fail.h"
#include "base/json.h"

namespace zeroshard {
namespace {

using namespace std::chrono_literals;

constexpr const char* kVerdictKey = "verdict";
constexpr const char* kRollKey = "roll call";

void poll(CollectiveLog::Clock::duration patience, const std::function<bool()>& done) {
  const auto deadline = CollectiveLog::Clock::now() + patience;
  while (!done() && CollectiveLog::Clock::now() < deadline) std::this_thread::sleep_for(5ms);
}

}  // namespace

void WatchdogStore::post_history(const CollectiveLog& log) {
  int64_t& posted = posted_counts_[log.name()];
  if (posted == log.count()) return;
  const CollectiveLog::History history = log.history();
  json::array recent;
  for (const auto& [hash, label] : history.recent) recent.push_back(json::array{hash, label});
  store_->set(text("history/", log.name(), "/", rank_),
              json::serialize(json::object{{"count", history.count}, {"recent", recent}}));
  posted = history.count;
}

CollectiveLog::History WatchdogStore::history_of(const CollectiveLog& log, int rank) {
  const std::string key = text("history/", log.name(), "/", rank);
  if (!store_->check({key})) return {};
  json::parse_options options;
  options.allow_invalid_utf8 = true;  // Labels hold parameter names and paths.
  const json::value posted = json::parse(store_->get_to_str(key), {}, options);
  CollectiveLog::History history{.count = posted.at("count").as_int64(), .recent = {}};
  for (const json::value& entry : posted.at("recent").as_array()) {
    history.recent.push_back(
        {entry.at(0).to_number<uint64_t>(), std::string(entry.at(1).as_string())});
  }
  return history;
}

void WatchdogStore::post_activity(const std::string& activity) {
  if (std::exchange(posted_activity_, activity) != activity)
    store_->set(text("activity/", rank_), activity);
}

std::string WatchdogStore::activity_of(int rank) {
  const std::string key = text("activity/", rank);
  return store_->check({key}) ? store_->get_to_str(key) : "starting";
}

void WatchdogStore::post_heartbeat() { store_->add(text("heartbeats/", rank_), 1); }
int64_t WatchdogStore::heartbeats_of(int rank) { return store_->add(text("heartbeats/", rank), 0); }

void WatchdogStore::post_process() { store_->add(text("process/", rank_), ::getpid()); }
int64_t WatchdogStore::process_of(int rank) { return store_->add(text("process/", rank), 0); }

void WatchdogStore::post_exit() {
  store_->set(text("exited/", rank_), "");
  store_->add("exited", 1);
}

bool WatchdogStore::has_exited(int rank) { return store_->check({text("exited/", rank)}); }
bool WatchdogStore::all_have_exited() { return store_->add("exited", 0) >= size_; }

std::optional<std::string> WatchdogStore::verdict() {
  if (!store_->check({kVerdictKey})) return std::nullopt;
  return store_->get_to_str(kVerdictKey);
}

std::string WatchdogStore::roll_call() {
  std::map<std::string, std::vector<int>> by_state;
  for (int rank = 0; rank < size_; ++rank) {
    const char* state = store_->check({text("informed/", rank)}) ? ""
                        : has_exited(rank)                       ? "exited, last seen "
                                                                 : "no answer, last seen ";
    by_state[state + activity_of(rank)].push_back(rank);
  }
  // List the states with the fewest ranks first, because those ranks are the likely cause.
  std::map<std::pair<size_t, int>, std::string> lines;
  for (const auto& [state, ranks] : by_state) {
    lines[{ranks.size(), ranks.front()}] = text("\n  rank ", listing(ranks), ": ", state);
  }
  constexpr size_t kMostLines = 16;
  std::string roll = "\nWhat the ranks were doing:";
  for (size_t shown = 0; const auto& [order, line] : lines) {
    if (++shown <= kMostLines) roll += line;
  }
  return lines.size() > kMostLines ? roll + "\n  and more" : roll;
}

std::string WatchdogStore::agree_on(const std::string& verdict) {
  const std::string first = store_->compareSet(kVerdictKey, "", verdict);
  store_->set(text("informed/", rank_), "");
  if (store_->add("informed", 1) == 1) {
    poll(1s + 4ms * size_,
         [&] { return store_->add("informed", 0) + store_->add("exited", 0) >= size_; });
    store_->set(kRollKey, roll_call());
  }
  poll(2s + 8ms * size_, [&] { return store_->check({kRollKey}); });
  const std::string roll = store_->check({kRollKey}) ? store_->get_to_str(kRollKey) : "";
  // Wait briefly until every informed rank has read the report, because the first rank to exit may
  // take the store or the launcher down with it.
  const int64_t informed = store_->add("informed", 0);
  store_->add("read", 1);
  try {
    poll(500ms, [&] { return store_->add("read", 0) >= informed; });
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): one has exited, so all have read.
  }
  return first + roll;
}

}  // namespace zeroshard
