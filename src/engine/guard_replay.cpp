#include "engine/guard_replay.h"

namespace zeroshard {
namespace {

/// Collective. The regions that hold a node of any rank's graph.
std::vector<std::shared_ptr<GuardedRegion>> regions_in_graph(
    const std::vector<std::shared_ptr<GuardedRegion>>& candidates, const Graph& graph,
    Group& group) {
  if (candidates.empty()) return {};
  std::string own;
  for (const auto& candidate : candidates)
    own += graph.has_node_in(candidate->begin, candidate->end) ? '1' : '0';
  const auto all = group.all_gather_object(
      own, text("find ", candidates.size(), " guards in backward"), std::ssize(own));
  std::vector<std::shared_ptr<GuardedRegion>> regions;
  for (size_t i = 0; i < candidates.size(); ++i) {
    const auto has_region = [&](const std::string& flags) { return flags[i] == '1'; };
    if (std::ranges::any_of(all, has_region)) regions.push_back(candidates[i]);
  }
  return regions;
}

std::vector<ParameterState*> own_among(Parameters parameters, const ParameterIndex& index) {
  std::vector<ParameterState*> own;
  for (const ParameterPtr& parameter : parameters) {
    if (const auto found = index.find(parameter.get()); found != index.end())
      own.push_back(found->second);
  }
  return own;
}

}  // namespace

GuardReplay::GuardReplay(const std::vector<std::shared_ptr<GuardedRegion>>& candidates,
                         const Graph& graph, Group& group, Reducer* reducer,
                         const ParameterIndex& index)
    : reducer_(reducer),
      index_(index),
      regions_(regions_in_graph(candidates, graph, group)),
      unsharded_(regions_.size()) {
  // Sort the boundaries by the guards' clock, which gives the same order on all ranks. Sequence
  // numbers would not: they differ between ranks, and are equal where a rank made no node.
  std::map<int64_t, Boundary, std::greater<>> by_time;
  for (size_t i = 0; i < regions_.size(); ++i) {
    const GuardedRegion& region = *regions_[i];
    by_time[region.closed_at] = {region.end, i, /*enters=*/true};
    by_time[region.opened_at] = {region.begin, i, /*enters=*/false};
    if (reducer == nullptr) continue;
    for (ParameterState* state : own_among(region.parameters, index)) reducer->hold(*state);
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
    std::vector<ParameterPtr> parameters = regions_[boundary.region]->parameters;
    // Another engine may have ended since, and made its parameters ordinary tensors.
    std::erase_if(parameters, std::logical_not());
    if (boundary.enters) {
      unsharded_[boundary.region].emplace(UnshardGuard::for_region(parameters, Buffers::kRecycled));
    } else {
      unsharded_[boundary.region].reset();
      if (reducer_ == nullptr) continue;
      for (ParameterState* state : own_among(parameters, index_)) reducer_->release(*state);
    }
  }
}

}  // namespace zeroshard
