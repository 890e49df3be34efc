#include "comm/store_exchange.h"

#include <sstream>
#include <thread>

#include <c10/util/ScopeExit.h>

#include "base/fail.h"
#include "comm/interrupt.h"
#include "comm/watchdog.h"

namespace zeroshard {

c10d::Store& StoreExchange::request(std::string_view sent) {
  ++traffic_.requests;
  traffic_.value_bytes += std::ssize(sent);
  return *store_;
}

std::string StoreExchange::get(const std::string& key) {
  std::string value = request().get_to_str(key);
  traffic_.value_bytes += std::ssize(value);
  return value;
}

void StoreExchange::barrier(const std::vector<int>& members, const std::string& key,
                            const std::string& what, bool interruptible) {
  using std::chrono::microseconds;
  if (members.size() == 1) return;
  watchdog_->begin_requiring_heartbeats();
  const auto end = c10::make_scope_exit([&] { watchdog_->end_requiring_heartbeats(); });
  request().set(text(key, "/", environment_.rank), "");
  const auto began = std::chrono::steady_clock::now();
  const auto deadline = began + environment_.timeout;
  // In a long wait, all members together poll at most 4,000 times a second.
  const microseconds longest_pause(std::max<int64_t>(10'000, 250 * std::ssize(members)));
  microseconds pause = longest_pause / 100;
  for (int64_t count = request().add(key, 1); count < std::ssize(members);
       count = store_->add(key, 0)) {
    watchdog_->throw_if_failed();
    if (interruptible && Interrupt::ends_wait(began)) {
      watchdog_->fail_job(
          text("rank ", environment_.rank, " was interrupted while it waited to ", what, "."), {});
    }
    for (const int member : members) {
      if (std::chrono::steady_clock::now() < deadline) break;
      if (request().check({text(key, "/", member)})) continue;
      watchdog_->fail_job(text("rank ", environment_.rank, " waited ",
                               environment_.timeout.count() / 1000, " s for rank ", member, " to ",
                               what, ". If it is only slow, raise ZEROSHARD_TIMEOUT."),
                          {});
    }
    std::this_thread::sleep_for(pause);
    pause = std::min(2 * pause, longest_pause);
  }
}

Reports StoreExchange::report(const std::vector<int>& members, const std::string& key,
                              const Report& own) {
  // An entry is the member's index and the message's length, a line break, and the message.
  const auto index = std::ranges::find(members, environment_.rank) - members.begin();
  const std::string entry = text(index, " ", own.message.size(), "\n", own.message);
  const auto next_entry = [](std::istream& in) {
    std::pair<int, std::string> read;
    size_t length = 0;
    (in >> read.first >> length).ignore();
    read.second.resize(length);
    in.read(read.second.data(), static_cast<std::streamsize>(length));
    return read;
  };
  const std::string failure = "aside/" + key + "/failure";
  const std::string results = "aside/" + key + "/results";
  if (own.failed) {
    request(entry).compareSet(failure, "", entry);
  } else {
    request(entry).append(results, {entry.begin(), entry.end()});
  }
  barrier(members, "aside/" + key, "finish " + key, /*interruptible=*/false);

  Reports reports;
  if (request().check({failure})) {
    std::istringstream in(get(failure));
    reports.failure = next_entry(in);
  } else if (own.collects) {
    std::istringstream in(get(results));
    reports.messages.resize(members.size());
    for (size_t i = 0; i < members.size(); ++i) {
      auto [member, message] = next_entry(in);
      reports.messages.at(member) = std::move(message);
    }
  }
  return reports;
}

}  // namespace zeroshard
