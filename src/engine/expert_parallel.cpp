#include "engine/expert_parallel.h"

#include "base/fail.h"
#include "base/notice.h"
#include "base/plain_tensors.h"

namespace zeroshard {

int expert_size_of(const std::vector<ModelParameter>& parameters) {
  for (const ModelParameter& parameter : parameters) {
    const ManagedStorage* storage = ManagedStorage::of(parameter.leaves.front());
    if (storage != nullptr) return storage->spec().expert_size;
  }
  return 1;
}

void require_experts(const ModelView& model, const std::vector<ModelParameter>& parameters,
                     const TrainingPlan& plan) {
  if (plan.expert_size == 1 || std::ranges::any_of(parameters, &ModelParameter::is_expert_stack))
    return;
  fail(plan.origin, " has \"expert_parallel\", but ", model.class_name,
       " has no stacks of experts that zeroshard can divide: those of transformers' registry of "
       "expert functions, and those of a C++ module that derives from HasExperts. Remove that "
       "section.");
}

void start_expert_parallelism(const OwnedModel& model) {
  const int degree = model.plan().expert_size;
  if (degree == 1) return;
  const int holders = model.groups().experts(degree).holders.size();
  // The tokens are counted on the host.
  model.groups().mesh.groups(at::kCPU);
  const auto uneven = std::ranges::find_if(model.parameters(), [](const ParameterState& state) {
    return state.is_expert_stack && !state.sharded->has_own_experts();
  });
  if (uneven == model.parameters().end() || rank() != 0) return;
  print_notice("a rank's experts in ", uneven->names.front(), " do not divide into ", holders,
               " equal shards, so that stack is gathered whole, as at stage 3. Another "
               "autoep_size or number of ranks may be faster.");
}

std::optional<double> take_expert_imbalance(OwnedModel& model) {
  if (model.plan().expert_size == 1) return std::nullopt;
  std::vector<int64_t> counts;
  std::vector<int64_t> sizes;
  for (ParameterState& state : model.parameters()) {
    if (!state.is_expert_stack) continue;
    std::vector<int64_t> own = std::exchange(state.routed_tokens, {});
    own.resize(sizes.emplace_back(state.sharded->shape().front()));
    counts.insert(counts.end(), own.begin(), own.end());
  }
  const PlainTensors plain;
  const at::Tensor sums = at::tensor(counts, at::kLong).to(at::kDouble);
  model.groups().mesh.groups(at::kCPU).all.all_reduce(sums, "count the experts' tokens").wait();
  std::optional<double> worst;
  for (const at::Tensor& layer : sums.split_with_sizes(sizes)) {
    const auto mean = layer.mean().item<double>();
    if (mean > 0) worst = std::max(worst.value_or(1), layer.max().item<double>() / mean);
  }
  return worst;
}

}  // namespace zeroshard
