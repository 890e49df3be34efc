#include "engine/prefetcher.h"

#include "parameter/unshard.h"

namespace zeroshard {

void Prefetcher::keep(ShardedParameter& parameter, int64_t needed_at) {
  if (!needed_at_.emplace(&parameter, needed_at).second) return;
  kept_.emplace(needed_at, &parameter);
  kept_elements_ += parameter.numel();
}

void Prefetcher::stop_keeping(const ShardedParameter& parameter) {
  const auto entry = needed_at_.extract(&parameter);
  if (entry.empty()) return;
  kept_.erase(entry.mapped());
  kept_elements_ -= parameter.numel();
}

void Prefetcher::keep_if_needed_soon(ShardedParameter& parameter, bool update_follows) {
  // With room for all parameters, none is ever resharded to make room, so any distinct key will do.
  if (limits_.keeps_all) return keep(parameter, parameter.id());
  const auto reuse = history_.reuse();
  if (!reuse || reuse->distance > limits_.reuse_distance) return;
  if (!reuse->after_backward || (limits_.spans_micro_batches && !update_follows))
    keep(parameter, reuse->position);
}

void Prefetcher::release_all(ParameterList& released) {
  for (int64_t position = history_.cursor(); position < frontier_; ++position)
    released.push_back(history_.parameter_at(position)->share());
  for (const auto& [position, parameter] : kept_) released.push_back(parameter->share());
  in_window_.clear();
  kept_.clear();
  needed_at_.clear();
  window_elements_ = kept_elements_ = 0;
  frontier_ = history_.cursor();
}

void Prefetcher::advance(const UseHistory::Use& use, ParameterList& released) {
  if (history_.predicts(use)) {
    if (history_.cursor() < frontier_ && --in_window_[use.first] == 0) {
      in_window_.erase(use.first);
      window_elements_ -= use.first->numel();
    }
    history_.add(use);
    frontier_ = std::max(frontier_, history_.cursor());
    return;
  }
  if (limits_.keeps_all) {
    for (int64_t position = history_.cursor(); position < frontier_; ++position)
      keep_if_needed_soon(*history_.parameter_at(position), /*update_follows=*/false);
    in_window_.clear();
    window_elements_ = 0;
  } else {
    release_all(released);
  }
  history_.add(use);
  frontier_ = history_.cursor();
}

// The window ends with backward, because an update may change the weights there.
void Prefetcher::extend_window(ParameterList& wanted) {
  for (; frontier_ >= 0 && frontier_ < history_.end() && window_elements_ < limits_.window;
       ++frontier_) {
    ShardedParameter* parameter = history_.parameter_at(frontier_);
    if (parameter == nullptr) break;
    if (!in_window_.contains(parameter)) {
      if (parameter->numel() > limits_.live - window_elements_) break;
      stop_keeping(*parameter);
      window_elements_ += parameter->numel();
      wanted.push_back(parameter->share());
    }
    ++in_window_[parameter];
  }
}

void Prefetcher::gather(Parameters wanted) const {
  // If the computation must wait for the first parameter, let it wait for only half of the window.
  // The other half then arrives while the first half is in use.
  size_t first = wanted.size();
  if (!wanted.front()->is_unsharded_everywhere()) {
    int64_t elements = 0;
    for (first = 1; first < wanted.size() && elements < limits_.window / 2; ++first)
      elements += wanted[first]->numel();
  }
  zeroshard::start_unshard(wanted.first(first), Buffers::kRecycled);
  zeroshard::start_unshard(wanted.subspan(first), Buffers::kRecycled);
}

void Prefetcher::start_unshard(ShardedParameter& parameter, const TaskContext& context) {
  ParameterList released;
  advance({&parameter, context.in_backward}, released);
  stop_keeping(parameter);
  ParameterList wanted{parameter.share()};
  // Refill the window only when half of it has been used, so that each collective carries about
  // half a window.
  if (window_elements_ <= limits_.window / 2) extend_window(wanted);
  if (!expects(parameter)) keep_if_needed_soon(parameter, context.update_follows);
  while (!kept_.empty() && kept_elements_ > limits_.live - window_elements_) {
    released.push_back(kept_.rbegin()->second->share());
    stop_keeping(*released.back());
  }
  for (const ParameterPtr& stale : released) {
    if (stale.get() != &parameter && !expects(*stale)) end_unshard(*stale);
  }
  gather(wanted);
}

void Prefetcher::end_backward(bool update_follows) {
  ParameterList released;
  if (update_follows || !limits_.spans_micro_batches) release_all(released);
  advance({}, released);
  for (const ParameterPtr& parameter : released) end_unshard(*parameter);
}

void Prefetcher::drop() {
  ParameterList released;
  release_all(released);
  for (const ParameterPtr& parameter : released) end_unshard(*parameter);
}

}  // namespace zeroshard
