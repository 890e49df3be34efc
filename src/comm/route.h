#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace zeroshard {

/// Names one task of the Schedule, alike on all ranks.
using TaskId = int64_t;

/// Of two tasks that ranks want at the same time, the one with the higher urgency runs first. IDs
/// follow the order of registration, which forward mostly follows and backward reverses.
inline constexpr TaskId kLastTaskId = (TaskId{1} << 40) - 1;
inline int64_t urgency(TaskId task, bool in_backward) {
  return in_backward ? task : kLastTaskId - task;
}

/// The tasks of one kind of pass, in an order that suits every rank. A rank's *trace* is the list
/// of the tasks that it wanted in one pass.
class Route {
 public:
  const std::vector<TaskId>& tasks() const { return tasks_; }

  /// Whether the trace is the route with some tasks left out.
  bool covers(std::span<const TaskId> trace) const;
  /// Inserts what the route lacks to cover the trace.
  void merge(std::span<const TaskId> trace, bool in_backward);
  void append(TaskId task);

  // To find the tasks that no rank wants any more.

  void note_wanted(size_t position) { wanted_[position] = 1; }
  /// For each position, 1 if this rank has wanted it since the route last changed or was pruned.
  const std::vector<int64_t>& wanted() const { return wanted_; }
  /// Counts a pass in which no rank wanted all of the route. Returns true if it is time to prune.
  bool count_partial_pass() { return ++partial_passes_ >= kPassesBeforePruning; }
  void prune(std::span<const int64_t> wanted_by_any);

 private:
  static constexpr int kPassesBeforePruning = 8;

  void replace(std::vector<TaskId> tasks);

  std::vector<TaskId> tasks_;
  std::vector<int64_t> wanted_;
  int partial_passes_ = 0;
};

}  // namespace zeroshard
