#include "engine/use_history.h"

namespace zeroshard {

void UseHistory::add(const Use& use) {
  cursor_ = predicts(use) ? cursor_ + 1 : -1;
  if (after_pair_.size() > longest_) after_pair_.clear();
  const Use previous = entries_.empty() ? Use{} : entries_.back().use;
  entries_.push_back({use, elements_, backwards_});
  if (use.first != nullptr) {
    elements_ += use.first->numel();
  } else {
    ++backwards_;
  }
  const int64_t after_pair = std::exchange(after_pair_[{previous, use}], end());
  const int64_t after_use = std::exchange(after_use_[use], end());
  const int64_t after_parameter = std::exchange(after_parameter_[use.first], end());
  if (after_parameter > forgotten_) entries_[after_parameter - 1 - forgotten_].next = end() - 1;
  if (cursor_ < 0) {
    const int64_t found = after_pair > forgotten_ ? after_pair : after_use;
    cursor_ = found > forgotten_ ? found : -1;
  }
  // `reuse` needs the entry before the cursor.
  if (entries_.size() > longest_ && cursor_ != forgotten_ + 1) {
    entries_.pop_front();
    ++forgotten_;
  }
}

std::optional<UseHistory::Reuse> UseHistory::reuse() const {
  if (cursor_ < 0) return std::nullopt;
  // The entry before the cursor is the earlier occurrence of the latest use.
  const Entry& earlier = at(cursor_ - 1);
  const Entry& next = at(earlier.next);
  return Reuse{earlier.next, next.elements_before - at(cursor_).elements_before,
               next.backwards_before != earlier.backwards_before};
}

}  // namespace zeroshard
