#include "comm/route.h"

#include <algorithm>
#include <set>

namespace zeroshard {

bool Route::covers(std::span<const TaskId> trace) const {
  for (const TaskId task : tasks_) {
    if (!trace.empty() && trace.front() == task) trace = trace.subspan(1);
  }
  return trace.empty();
}

void Route::merge(std::span<const TaskId> trace, bool in_backward) {
  std::set<std::pair<TaskId, size_t>> positions;
  for (size_t i = 0; i < tasks_.size(); ++i) positions.emplace(tasks_[i], i);
  std::vector<TaskId> merged;
  size_t own = 0;
  size_t theirs = 0;
  // Between two tasks that both lists have, the rest interleave by urgency. Experts that different
  // passes chose then end up in one order.
  const auto interleave = [&](size_t own_end, size_t their_end) {
    while (own < own_end || theirs < their_end) {
      const bool takes_own =
          theirs == their_end || (own < own_end && urgency(tasks_[own], in_backward) >
                                                       urgency(trace[theirs], in_backward));
      merged.push_back(takes_own ? tasks_[own++] : trace[theirs++]);
    }
  };
  for (size_t i = 0; i < trace.size(); ++i) {
    const auto found = positions.lower_bound({trace[i], own});
    if (found == positions.end() || found->first != trace[i]) continue;
    interleave(found->second, i);
    merged.push_back(trace[i]);
    ++own;
    ++theirs;
  }
  interleave(tasks_.size(), trace.size());
  replace(std::move(merged));
}

void Route::append(TaskId task) {
  std::vector<TaskId> longer = tasks_;
  longer.push_back(task);
  replace(std::move(longer));
}

void Route::prune(std::span<const int64_t> wanted_by_any) {
  std::vector<TaskId> kept;
  for (size_t i = 0; i < tasks_.size(); ++i) {
    if (wanted_by_any[i] != 0) kept.push_back(tasks_[i]);
  }
  replace(std::move(kept));
}

void Route::replace(std::vector<TaskId> tasks) {
  tasks_ = std::move(tasks);
  wanted_.assign(tasks_.size(), 0);
  partial_passes_ = 0;
}

}  // namespace zeroshard
