#pragma once

#include <deque>
#include <unordered_map>

#include <boost/container_hash/hash.hpp>

#include "parameter/managed_storage.h"

namespace zeroshard {

/// Gathers parameters ahead of their use. It predicts that faults will go on as they did the last
/// time that the latest two followed each other, which needs no notion of a step or a module.
///
/// Its decisions depend on the order of faults alone, so every rank makes the same ones.
class Prefetcher {
 public:
  /// It keeps up to `window` elements gathered ahead, and overshoots by at most one parameter.
  Prefetcher(int64_t window, size_t parameters);

  void fault(Page& page);
  bool expects(const Page& page) const { return expected_.contains(&page); }

  void begin_backward() { in_backward_ = true; }
  /// Nothing is prefetched across this point, since an update may follow.
  void end_backward();
  /// Frees what was gathered ahead.
  void drop();

 private:
  using Use = std::pair<Page*, bool>;  // And whether in backward. Null for the end of one.

  int64_t end() const { return forgotten_ + std::ssize(history_); }
  const Use& at(int64_t position) const { return history_[position - forgotten_]; }
  bool follows_prediction(const Use& use);
  void remember(const Use& use);
  std::vector<PagePtr> abandon_window();
  void extend_window(std::vector<PagePtr>& wanted);

  int64_t window_;
  size_t longest_history_;
  bool in_backward_ = false;

  std::deque<Use> history_;
  int64_t forgotten_ = 0;
  // The position after the latest occurrence.
  std::unordered_map<std::pair<Use, Use>, int64_t, boost::hash<std::pair<Use, Use>>> after_pair_;
  std::unordered_map<Use, int64_t, boost::hash<Use>> after_use_;

  // The window is history_ from cursor_ to frontier_. A negative cursor means no prediction.
  int64_t cursor_ = -1;
  int64_t frontier_ = -1;
  std::unordered_map<const Page*, int> expected_;
  int64_t expected_elements_ = 0;
};

}  // namespace zeroshard
