#pragma once

#include <map>

#include "config/plan.h"
#include "engine/use_history.h"

namespace zeroshard {

/// Decides which parameters are unsharded between their uses. It gathers the parameters that the
/// history predicts next, which make up the *window*. It also *keeps* a parameter whose next use
/// lies beyond the window, if the limits leave room. To make room, it reshards the kept parameter
/// that will be needed last. What remains at the end of forward is therefore the last layers, and a
/// tied embedding stays from its first use to the output layer.
///
/// Its decisions depend only on the order of uses in the Schedule, which includes those of the
/// other ranks, so every rank makes the same ones.
class Prefetcher {
 public:
  Prefetcher(const GatherLimits& limits, size_t parameters)
      : limits_(limits), history_(parameters) {}

  /// Records a use of `parameter`, and starts gathering it and the parameters predicted to follow.
  void start_unshard(ShardedParameter& parameter, const TaskContext& context);
  /// Whether the parameter is in the window or is kept.
  bool expects(const ShardedParameter& parameter) const {
    return in_window_.contains(&parameter) || needed_at_.contains(&parameter);
  }

  void end_backward(bool update_follows);
  /// Reshards the parameters that are in the window or are kept.
  void drop();

 private:
  using ParameterList = std::vector<ParameterPtr>;

  /// Adds `use` to the history, and moves the window past it. If `use` was not predicted, the
  /// parameters that the old prediction held are appended to `released`.
  void advance(const UseHistory::Use& use, ParameterList& released);
  /// Empties the window and keeps nothing. Appends all those parameters to `released`.
  void release_all(ParameterList& released);
  /// Fills the window, and appends the parameters that have entered it to `wanted`.
  void extend_window(ParameterList& wanted);
  void keep_if_needed_soon(ShardedParameter& parameter, bool update_follows);
  void keep(ShardedParameter& parameter, int64_t needed_at);
  void stop_keeping(const ShardedParameter& parameter);
  /// `wanted` is the parameter that is needed now, followed by those that have entered the window.
  void gather(Parameters wanted) const;

  GatherLimits limits_;
  UseHistory history_;

  // The window is the part of the history from its cursor to `frontier_`.
  int64_t frontier_ = -1;
  std::unordered_map<const ShardedParameter*, int> in_window_;  // How often each occurs there.
  int64_t window_elements_ = 0;

  // The kept parameters, by the position of their next use, and the inverse of that.
  std::map<int64_t, ShardedParameter*> kept_;
  std::unordered_map<const ShardedParameter*, int64_t> needed_at_;
  int64_t kept_elements_ = 0;
};

}  // namespace zeroshard
