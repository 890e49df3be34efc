#include "simulator/call_order.h"

#include <array>
#include <deque>
#include <map>
#include <set>

#include "simulator/report.h"
#include "simulator/shared_file.h"

namespace zeroshard::simulator {
namespace {

struct LoggedCall {
  bool operator==(const LoggedCall&) const = default;

  uint64_t communicator = 0;
  std::array<char, 120> description{};
};

struct CallLog {
  int rank;
  std::atomic<size_t> count;
  // A ring. No rank gets this many calls ahead of another in a job that communicates at all.
  std::array<LoggedCall, 1 << 14> calls;
};

struct Peer {
  const CallLog* log = nullptr;
  size_t read = 0;
  std::set<uint64_t> communicators;
  std::deque<LoggedCall> unmatched;  // This process's calls that the peer has yet to make.
  bool diverged = false;
};

struct CallOrder {
  CallOrder() { own.rank = place().rank; }

  SharedFile file = SharedFile::create(sizeof(CallLog));
  CallLog& own = *static_cast<CallLog*>(file.data);
  std::map<std::string, Peer> peers;
};

void compare_with(Peer& peer) {
  const size_t count = peer.log->count;
  const auto& calls = peer.log->calls;
  if (count - peer.read > calls.size()) peer.read = count - calls.size();
  for (; peer.read < count; ++peer.read) {
    const LoggedCall theirs = calls.at(peer.read % calls.size());
    if (!peer.communicators.contains(theirs.communicator)) continue;
    if (peer.unmatched.empty()) return;
    const LoggedCall ours = peer.unmatched.front();
    peer.unmatched.pop_front();
    if (ours == theirs) continue;
    report(text("collectives in different orders: this rank issues ", ours.description.data(),
                " where rank ", peer.log->rank, " issues ", theirs.description.data(),
                ours.communicator == theirs.communicator ? "." : " on another communicator."));
    peer.diverged = true;
    return;
  }
}

}  // namespace

std::string call_log_address() { return lasting<CallOrder>().file.path; }

void add_peer(uint64_t communicator, const std::string& log_address) {
  const std::scoped_lock lock(state_mutex());
  Peer& peer = lasting<CallOrder>().peers[log_address];
  if (peer.log == nullptr)
    peer.log = static_cast<CallLog*>(SharedFile::open(log_address, sizeof(CallLog)).data);
  peer.communicators.insert(communicator);
}

// Each process logs a call before it reads its peers' logs, so of two ranks at least one sees both.
void log_call(uint64_t communicator, const std::string& call) {
  LoggedCall logged{communicator};
  call.copy(logged.description.data(), logged.description.size() - 1);
  const std::scoped_lock lock(state_mutex());
  CallLog& own = lasting<CallOrder>().own;
  own.calls.at(own.count % own.calls.size()) = logged;
  ++own.count;
  for (auto& [address, peer] : lasting<CallOrder>().peers) {
    if (peer.diverged) continue;
    if (peer.communicators.contains(communicator)) peer.unmatched.push_back(logged);
    compare_with(peer);
  }
}

}  // namespace zeroshard::simulator
