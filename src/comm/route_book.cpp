#include "comm/route_book.h"

namespace zeroshard {
namespace {

// Under expert parallelism, each layer divides a pass into several.
constexpr size_t kMostRoutes = 4096;
// More ranks than this may stray in a large job. Later passes then add their traces.
constexpr int kMostMergesForOnePass = 4;
// A route of which every rank wants only a small part costs more than asking for each task does.
constexpr int64_t kMostTasksForOneWanted = 4;
constexpr const char* kLabel = "learn the order of a pass";

/// Collective. Returns the trace of `rank`, which has at most `longest` tasks.
std::vector<TaskId> trace_of(int rank, std::span<const TaskId> own, int64_t longest, Group& ranks) {
  std::vector<TaskId> tasks(longest, -1);
  if (ranks.rank() == rank) std::ranges::copy(own, tasks.begin());
  ranks.all_max(tasks, kLabel);
  std::erase(tasks, -1);
  return tasks;
}

}  // namespace

Route& RouteBook::begin(const PassKind& kind) {
  if (routes_.size() >= kMostRoutes) clear();
  previous_ = std::exchange(present_, kind);
  return routes_[kind];
}

void RouteBook::learn(const Report& report, std::span<const TaskId> trace, Group& ranks) {
  if (!present_) return;
  // A return to just one weight, as to a tied embedding, was the end of the pass before.
  if (present_->repeats && report.longest_trace == 1 && previous_ && !previous_->is_backward) {
    Route& before = routes_[*previous_];
    if (!before.tasks().empty() && before.tasks().back() != present_->first)
      return before.append(present_->first);
  }
  Route& route = routes_[*present_];
  std::optional<int> rank = report.straying_rank;
  for (int merges = 0; rank && merges < kMostMergesForOnePass; ++merges) {
    route.merge(trace_of(*rank, trace, report.longest_trace, ranks), present_->is_backward);
    std::array vote{vote_if(!route.covers(trace), ranks)};
    ranks.all_max(vote, kLabel);
    rank = first_voter(vote[0], ranks);
  }
  const int64_t length = std::ssize(route.tasks());
  if (length > kMostTasksForOneWanted * report.longest_trace) {
    route = {};
  } else if (!report.straying_rank && length > report.longest_trace && route.count_partial_pass()) {
    std::vector<int64_t> wanted = route.wanted();
    ranks.all_max(wanted, kLabel);
    route.prune(wanted);
  }
}

}  // namespace zeroshard
