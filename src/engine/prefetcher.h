#pragma once

#include <deque>
#include <unordered_map>

#include <boost/container_hash/hash.hpp>

#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// Gathers parameters ahead of their use. The prefetcher records the order in which operations use
/// parameters. It looks for the last time that the two most recent parameters were used one after
/// the other, and gathers the parameters that followed them then. It therefore needs to know
/// nothing about steps or modules.
///
/// Its decisions depend only on that order, and never on timing, so every rank makes the same ones.
class Prefetcher {
 public:
  /// Up to `window` elements are gathered ahead, and at most one more parameter beyond that.
  /// `parameters` is their number in the model, which sets the length of the history.
  Prefetcher(int64_t window, size_t parameters);

  /// Records a use of `parameter`, and starts gathering it and the parameters predicted to follow.
  void start_unshard(ShardedParameter& parameter);
  /// Whether the parameter is among those that are gathered ahead.
  bool expects(const ShardedParameter& parameter) const { return expected_.contains(&parameter); }

  void begin_backward() { in_backward_ = true; }
  /// Nothing is prefetched across the end of backward, because an update may change the weights
  /// there.
  void end_backward();
  /// Reshards the parameters that were gathered ahead.
  void drop();

 private:
  /// A parameter, and whether it was used in backward. A null parameter marks the end of backward.
  using Use = std::pair<ShardedParameter*, bool>;

  // A position counts all uses so far, including those that have left the history.
  int64_t end() const { return forgotten_ + std::ssize(history_); }
  const Use& at(int64_t position) const { return history_[position - forgotten_]; }
  /// If `use` is the predicted one, moves the window past it and returns true.
  bool follows_prediction(const Use& use);
  /// Adds `use` to the history. If there is no prediction, looks for a new one.
  void remember(const Use& use);
  /// Empties the window, and returns the parameters that were in it.
  std::vector<ParameterPtr> abandon_window();
  /// Fills the window, and appends the parameters that have entered it to `wanted`.
  void extend_window(std::vector<ParameterPtr>& wanted);

  int64_t window_;
  size_t longest_history_;
  bool in_backward_ = false;

  std::deque<Use> history_;
  int64_t forgotten_ = 0;  // The number of uses that have left the front of the history.
  // For each pair of consecutive uses, and for each single use: the position after its last
  // occurrence.
  std::unordered_map<std::pair<Use, Use>, int64_t, boost::hash<std::pair<Use, Use>>> after_pair_;
  std::unordered_map<Use, int64_t, boost::hash<Use>> after_use_;

  // The window is the part of the history from `cursor_` to `frontier_`. Its uses are predicted to
  // come next, and their parameters have been gathered. A negative cursor means that there is no
  // prediction.
  int64_t cursor_ = -1;
  int64_t frontier_ = -1;
  std::unordered_map<const ShardedParameter*, int> expected_;  // How often each is in the window.
  int64_t expected_elements_ = 0;
};

}  // namespace zeroshard
