#pragma once

#include <deque>
#include <optional>
#include <unordered_map>

#include <boost/container_hash/hash.hpp>

#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// Records the order in which operations use parameters, and predicts the uses to come. It looks
/// for the last time that the two most recent parameters were used one after the other, and expects
/// the uses that followed them then. It therefore needs to know nothing about steps or modules.
///
/// A position counts all uses so far, including those that have been forgotten.
class UseHistory {
 public:
  /// A parameter, and whether it was used in backward. A null parameter marks the end of backward.
  using Use = std::pair<ShardedParameter*, bool>;

  /// When the parameter of the latest use is expected again.
  struct Reuse {
    int64_t position;
    int64_t distance;     // The elements of all uses in between.
    bool after_backward;  // Whether a backward pass ends in between.
  };

  /// `parameters` is their number in the model, which sets the length of the history.
  explicit UseHistory(size_t parameters) : longest_(16 * parameters + 4096) {}

  bool predicts(const Use& use) const {
    return cursor_ >= 0 && cursor_ < end() && at(cursor_).use == use;
  }
  /// Adds a use. If it was not the predicted one, looks for a new prediction.
  void add(const Use& use);

  /// The uses from this position up to `end` are predicted to come next. It is negative if there is
  /// no prediction.
  int64_t cursor() const { return cursor_; }
  int64_t end() const { return forgotten_ + std::ssize(entries_); }
  ShardedParameter* parameter_at(int64_t position) const { return at(position).use.first; }
  std::optional<Reuse> reuse() const;

 private:
  struct Entry {
    Use use;
    int64_t elements_before;   // Of all earlier uses.
    int64_t backwards_before;  // The backward passes that ended earlier.
    int64_t next = -1;         // The position of the same parameter's next use.
  };

  const Entry& at(int64_t position) const { return entries_[position - forgotten_]; }

  size_t longest_;
  std::deque<Entry> entries_;
  int64_t forgotten_ = 0;  // The number of uses that have left the front of `entries_`.
  int64_t elements_ = 0;
  int64_t backwards_ = 0;
  int64_t cursor_ = -1;
  // For each pair of consecutive uses, each single use and each parameter: the position after its
  // last occurrence.
  std::unordered_map<std::pair<Use, Use>, int64_t, boost::hash<std::pair<Use, Use>>> after_pair_;
  std::unordered_map<Use, int64_t, boost::hash<Use>> after_use_;
  std::unordered_map<const ShardedParameter*, int64_t> after_parameter_;
};

}  // namespace zeroshard
