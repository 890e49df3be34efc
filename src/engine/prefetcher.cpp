#include "engine/prefetcher.h"

#include "parameter/unshard.h"

namespace zeroshard {

Prefetcher::Prefetcher(int64_t window, size_t parameters)
    : window_(window), longest_history_(16 * parameters + 4096) {}

bool Prefetcher::follows_prediction(const Use& use) {
  if (cursor_ < forgotten_ || cursor_ >= end() || at(cursor_) != use) return false;
  if (cursor_ < frontier_ && --expected_[use.first] == 0) {
    expected_.erase(use.first);
    expected_elements_ -= use.first->numel();
  }
  frontier_ = std::max(frontier_, ++cursor_);
  return true;
}

std::vector<ParameterPtr> Prefetcher::abandon_window() {
  std::vector<ParameterPtr> abandoned;
  for (int64_t position = cursor_; position < frontier_; ++position) {
    abandoned.push_back(at(position).first->share());
  }
  expected_.clear();
  expected_elements_ = 0;
  frontier_ = cursor_;
  return abandoned;
}

void Prefetcher::remember(const Use& use) {
  if (after_pair_.size() > longest_history_) after_pair_.clear();
  const Use previous = history_.empty() ? Use{} : history_.back();
  history_.push_back(use);
  const int64_t after_pair = std::exchange(after_pair_[{previous, use}], end());
  const int64_t after_use = std::exchange(after_use_[use], end());
  if (cursor_ < 0) {
    const int64_t found = after_pair > forgotten_ ? after_pair : after_use;
    cursor_ = frontier_ = found > forgotten_ ? found : -1;
  }
  if (history_.size() > longest_history_ && cursor_ != forgotten_) {
    history_.pop_front();
    ++forgotten_;
  }
}

void Prefetcher::extend_window(std::vector<ParameterPtr>& wanted) {
  for (; frontier_ >= 0 && frontier_ < end() && expected_elements_ < window_; ++frontier_) {
    ShardedParameter* parameter = at(frontier_).first;
    if (parameter == nullptr) break;
    if (expected_[parameter]++ > 0) continue;
    expected_elements_ += parameter->numel();
    wanted.push_back(parameter->share());
  }
}

void Prefetcher::start_unshard(ShardedParameter& parameter) {
  const Use use{&parameter, in_backward_};
  std::vector<ParameterPtr> abandoned;
  if (!follows_prediction(use)) {
    abandoned = abandon_window();
    cursor_ = frontier_ = -1;
  }
  remember(use);

  std::vector<ParameterPtr> wanted{parameter.share()};
  // Refill the window only when half of it has been used, so that several small parameters enter it
  // at once and can share a collective.
  if (expected_elements_ <= window_ / 2) extend_window(wanted);
  for (const ParameterPtr& stale : abandoned) {
    if (stale.get() != &parameter && !expects(*stale)) stale->reshard();
  }
  zeroshard::start_unshard(wanted, Buffers::kRecycled);
}

void Prefetcher::end_backward() {
  in_backward_ = false;
  drop();
  if (!follows_prediction(Use{})) cursor_ = frontier_ = -1;
  remember(Use{});
}

void Prefetcher::drop() {
  for (const ParameterPtr& parameter : abandon_window()) parameter->reshard();
}

}  // namespace zeroshard
