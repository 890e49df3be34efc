#include "engine/buckets.h"

#include <map>

#include "parameter/all_gather.h"

namespace zeroshard {
namespace {

/// The trained parameters, sorted by when their gradients are complete. Those whose gradients do
/// not come are last.
std::vector<ParameterState*> completion_order(ParameterStates& parameters,
                                              std::span<const Delivery> deliveries) {
  std::vector<std::pair<int64_t, size_t>> turns;  // Each with a parameter's index.
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].is_trained()) turns.emplace_back(deliveries[i].turn, i);
  }
  std::ranges::sort(turns, std::greater<>());
  std::vector<ParameterState*> order;
  order.reserve(turns.size());
  for (const auto& [turn, index] : turns) order.push_back(&parameters[index]);
  return order;
}

}  // namespace

std::vector<Delivery> first_ranks_deliveries(std::vector<Delivery> own, Group& ranks) {
  const auto bytes = static_cast<int64_t>(own.size() * sizeof(Delivery));
  ranks.broadcast_coalesced({at::from_blob(own.data(), {bytes}, at::kByte)},
                            "plan the gradient buckets");
  ranks.confirm("plan the gradient buckets");
  return own;
}

std::vector<Bucket> plan_buckets(ParameterStates& parameters, std::span<const Delivery> deliveries,
                                 const TrainingPlan& plan, const Group& ranks) {
  const std::vector<ParameterState*> order = completion_order(parameters, deliveries);
  int64_t total = 0;
  for (const ParameterState* state : order) total += state->sharded->numel();
  // With one rank and no offload, a gradient needs no further work, so it waits for no other.
  const bool is_final = ranks.size() == 1 && plan.optimizer_tier == Tier::kDevice;
  const int64_t capacity = is_final ? 0 : plan.bucket_elements(total, ranks.device().is_cpu());

  std::vector<Bucket> buckets;
  const auto close = [&](Bucket bucket) {
    if (bucket.members.empty()) return;
    // The members' sums may lie side by side in one buffer. Odd sizes come last, so that they do
    // not misalign the others.
    std::ranges::stable_partition(bucket.members, [](const ParameterState* state) {
      return state->sharded->layout().partition.chunk % 8 == 0;
    });
    std::vector<ParameterPtr> members;
    members.reserve(bucket.members.size());
    for (const ParameterState* state : bucket.members) members.push_back(state->sharded);
    bucket.label = "reduce the gradients of " + label_of(members);
    buckets.push_back(std::move(bucket));
  };
  // One bucket is open for each set of groups and each dtype. Groups are numbered as they appear,
  // because the order of their addresses would differ between ranks.
  std::map<const ProcessGroups*, size_t> numbers;
  std::map<std::pair<size_t, at::ScalarType>, Bucket> open;
  for (ParameterState* state : order) {
    const ShardedParameter& parameter = *state->sharded;
    const size_t number = numbers.emplace(&parameter.groups(), numbers.size()).first->second;
    Bucket& bucket = open[{number, parameter.dtype()}];
    bucket.members.push_back(state);
    bucket.elements += parameter.numel();
    if (bucket.elements >= capacity || bucket.members.size() == kMostCoalesced)
      close(std::exchange(bucket, {}));
  }
  for (auto& [key, bucket] : open) close(std::move(bucket));
  return buckets;
}

}  // namespace zeroshard
