#include "parameter/guarded_region.h"

#include <mutex>

#include <torch/csrc/autograd/graph_task.h>

namespace zeroshard {
namespace {

struct Queues {
  std::mutex mutex;  // It also guards the regions in each queue.
  std::vector<GuardedRegionQueue*> live;
};

/// Never destroyed, because an engine may have a static lifetime.
Queues& queues() {
  static auto* const kQueues = new Queues;
  return *kQueues;
}

}  // namespace

void GuardedRegionStart::end(Parameters parameters) const {
  const bool in_backward = torch::autograd::get_current_graph_task_id() >= 0;
  if (!at::GradMode::is_enabled() || in_backward || parameters.empty()) return;
  const auto region = std::make_shared<GuardedRegion>();
  region->parameters.assign(parameters.begin(), parameters.end());
  region->begin = first_node_;
  region->opened_at = time_;
  region->close();
  GuardedRegionQueue::offer(region);
  GuardedRegionLog::add(region);
}

GuardedRegionQueue::GuardedRegionQueue(Filter wants) : wants_(std::move(wants)) {
  const std::scoped_lock lock(queues().mutex);
  queues().live.push_back(this);
}

GuardedRegionQueue::~GuardedRegionQueue() {
  const std::scoped_lock lock(queues().mutex);
  std::erase(queues().live, this);
}

void GuardedRegionQueue::offer(const std::shared_ptr<GuardedRegion>& region) {
  // Only a step clears a queue, so a long evaluation with grad mode on would let it grow forever.
  constexpr ptrdiff_t kMostRegions = 1 << 16;
  const std::scoped_lock lock(queues().mutex);
  for (GuardedRegionQueue* queue : queues().live) {
    if (!queue->wants_(*region)) continue;
    auto& regions = queue->regions_;
    if (std::ssize(regions) >= kMostRegions)
      regions.erase(regions.begin(), regions.begin() + kMostRegions / 2);
    regions.push_back(region);
  }
}

std::vector<std::shared_ptr<GuardedRegion>> GuardedRegionQueue::regions() const {
  const std::scoped_lock lock(queues().mutex);
  return regions_;
}

void GuardedRegionQueue::clear() {
  const std::scoped_lock lock(queues().mutex);
  regions_.clear();
}

}  // namespace zeroshard
