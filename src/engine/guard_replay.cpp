#include "engine/guard_replay.h"

#include <map>

namespace zeroshard {

GuardReplay::GuardReplay(std::vector<std::shared_ptr<GuardedRegion>> candidates, const Graph& graph)
    : regions_(std::move(candidates)) {
  std::erase_if(regions_,
                [&](const auto& region) { return !graph.has_node_in(region->begin, region->end); });
  unsharded_ = std::vector<std::optional<UnshardGuard>>(regions_.size());
  std::map<int64_t, Boundary, std::greater<>> by_time;
  for (size_t i = 0; i < regions_.size(); ++i) {
    const GuardedRegion& region = *regions_[i];
    by_time[region.closed_at] = {region.end, i, /*enters=*/true};
    by_time[region.opened_at] = {region.begin, i, /*enters=*/false};
  }
  for (const auto& [time, boundary] : by_time) {
    boundaries_.push_back(boundary);
    graph.before_passing(boundary.sequence,
                         [weak = std::weak_ptr(self_), sequence = boundary.sequence] {
                           if (const auto self = weak.lock()) (*self)->pass_boundaries(sequence);
                         });
  }
}

void GuardReplay::pass_boundaries(uint64_t sequence) {
  while (passed_ < boundaries_.size() && boundaries_[passed_].sequence >= sequence) {
    const Boundary& boundary = boundaries_[passed_++];
    if (!boundary.enters) {
      unsharded_[boundary.region].reset();
      continue;
    }
    std::vector<ParameterPtr> parameters = regions_[boundary.region]->parameters;
    // Another engine may have ended since, and made its parameters ordinary tensors.
    std::erase_if(parameters, std::logical_not());
    if (!parameters.empty()) parameters.front()->guards().trained_guard = label_of(parameters);
    unsharded_[boundary.region].emplace(UnshardGuard::for_operation(parameters));
  }
}

}  // namespace zeroshard
