#pragma once

#include <map>

#include "comm/task.h"
#include "engine/owned_model.h"
#include "engine/reducer.h"

namespace zeroshard {

/// The reductions of one model, as tasks of the Schedule. Any rank may ask for them, and a rank
/// that runs no backward pass takes part all the same, whenever it next waits for the others.
class GradientTasks {
 public:
  /// `begin` is called before a pass changes the reduced gradients, and `end` after it, whether or
  /// not this rank runs that pass.
  GradientTasks(OwnedModel& model, Reducer& reducer, std::function<void()> begin,
                std::function<void()> end);

  /// Asks for the reduction of the gradient of the parameter with this index.
  void reduce(size_t parameter, Extent extent) { reductions_.at({parameter, extent}).request(); }
  /// Asks for the reduction of all gradients that have only been added up on this rank.
  void reduce_remaining();
  /// Call this last in a backward pass. It waits for the reductions.
  void end_pass() { end_.request(); }
  /// Like the two above, outside a backward pass. Does nothing if there are no such gradients.
  void flush();

  /// Waits until no other rank may need the tasks.
  void finish_serving() const { end_.finish_serving(); }

  /// This rank has left its backward pass. Other ranks may still add to that pass's sums, and those
  /// must not bring back a gradient that this rank has dropped since.
  void note_left(bool has_failed);
  void note_dropped(size_t parameter) { dropped_since_[parameter] = true; }

 private:
  void run_reduction(size_t parameter, Extent extent, const TaskContext& context);
  void run_end(const TaskContext& context);

  OwnedModel& model_;
  Reducer& reducer_;
  std::function<void()> begin_pass_;
  std::function<void()> end_pass_;
  bool has_begun_ = false;
  int64_t left_pass_ = -1;
  bool has_failed_ = false;  // In that pass.
  std::vector<bool> dropped_since_;
  // The destructor of a task may run any of them, so they come last.
  Task end_;
  std::map<std::pair<size_t, Extent>, Task> reductions_;
};

}  // namespace zeroshard
