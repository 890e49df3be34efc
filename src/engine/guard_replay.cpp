#include "engine/guard_replay.h"

namespace zeroshard {

GuardReplay::GuardReplay(const std::vector<std::shared_ptr<GuardedRegion>>& candidates,
                         const Graph& graph, Group& group, Reducer& reducer,
                         const ParameterIndex& slots) {
  std::string crossed;
  for (const auto& candidate : candidates) {
    crossed += graph.has_node_in(candidate->begin, candidate->end) ? '1' : '0';
  }
  if (!candidates.empty()) {
    const auto all = group.all_gather_object(
        crossed, text("find ", candidates.size(), " guards in backward"), std::ssize(crossed));
    for (size_t i = 0; i < candidates.size(); ++i) {
      const auto crosses = [&](const std::string& flags) { return flags[i] == '1'; };
      if (std::ranges::any_of(all, crosses)) divergences_.push_back(candidates[i]);
    }
  }

  // Sequence numbers differ by rank, and may be equal where a rank made no node, so the order of
  // the boundaries comes from the clock of guards, which all ranks share.
  std::map<int64_t, Boundary, std::greater<>> by_time;
  for (size_t i = 0; i < divergences_.size(); ++i) {
    const GuardedRegion& divergence = *divergences_[i];
    by_time[divergence.closed_at] = {divergence.end, i, true};
    by_time[divergence.opened_at] = {divergence.begin, i, false};
    for (const PagePtr& page : divergence.pages) reducer.hold(*slots.at(page.get()));
  }
  for (const auto& [time, boundary] : by_time) boundaries_.push_back(boundary);
  leases_.resize(divergences_.size());

  pass_ = std::make_shared<std::function<void(uint64_t)>>([this, &reducer,
                                                           &slots](uint64_t sequence) {
    while (passed_ < boundaries_.size() && boundaries_[passed_].sequence >= sequence) {
      const Boundary& boundary = boundaries_[passed_++];
      const std::vector<PagePtr>& pages = divergences_[boundary.divergence]->pages;
      if (boundary.enters) {
        leases_[boundary.divergence].emplace(UnshardGuard::for_guard(pages, Buffers::kRecycled));
      } else {
        leases_[boundary.divergence].reset();
        for (const PagePtr& page : pages) reducer.release(*slots.at(page.get()));
      }
    }
  });
  for (const Boundary& boundary : boundaries_) {
    graph.before_passing(boundary.sequence, [weak = std::weak_ptr(pass_), at = boundary.sequence] {
      if (const auto pass = weak.lock()) (*pass)(at);
    });
  }
}

}  // namespace zeroshard
