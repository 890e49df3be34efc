#pragma once

#include <functional>
#include <string>

#include <zeroshard/mesh.h>

#include "comm/route.h"

namespace zeroshard {

/// The circumstances in which a task runs. All but the first are the same on every rank.
struct TaskContext {
  bool is_wanted = true;  // False if this rank only takes part for the others.
  bool in_backward = false;
  bool update_follows =
      false;          // Whether the weights are expected to change after this micro-batch.
  int64_t pass = -1;  // Counts the Schedule's passes. -1 outside them.
};

/// Collective work that any rank may ask for by itself, such as the gather of one weight. The
/// Schedule then runs it on every rank, at the same place among their collectives. So `work` must
/// make the same collective calls whether or not this rank has asked for it.
class Task {
 public:
  /// In the order of their urgency in backward, for one parameter.
  enum class Kind : uint8_t {
    kSummons,
    kWrite,
    kEndBackward,
    kFindWeightUnit,
    kReduce,
    kGather,
    kReduceExperts
  };

  /// `parameter` is the ID of the parameter that the task is for, or of its model's first one.
  Task(Kind kind, const Mesh& mesh, int64_t parameter, std::function<void(const TaskContext&)> work,
       std::function<std::string()> label);
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  /// If other ranks may still need the task, waits until they do not. See `Schedule::leave`.
  ~Task();

  /// Returns when the task has run for this rank. Other tasks may run first.
  void request(bool update_follows = false);
  /// Like `request`, but the task runs only when no rank is in a pass.
  void request_between_passes();
  /// Runs the task on this rank alone, for when it needs no other.
  void run_alone(bool update_follows = false) const;
  /// Does now what the destructor would wait for.
  void finish_serving() const;

 private:
  friend class Schedule;

  TaskId id_ = -1;  // Negative on a mesh that has one data-parallel rank.
  std::function<void(const TaskContext&)> work_;
  std::function<std::string()> label_;
  int64_t last_run_ = -1;  // The Schedule's count of meetings at that time.
};

}  // namespace zeroshard
