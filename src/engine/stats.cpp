#include "engine/stats.h"

#include <set>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "device/out_of_memory.h"
#include "device/peak_memory.h"

namespace zeroshard {
namespace {

const char* next_setting(const TrainingPlan& plan, bool on_cpu, int data_ranks) {
  if (data_ranks > 1 && !plan.reshard_weights) return "a higher zero_optimization.stage";
  if (!on_cpu && !plan.offloads_optimizer()) return R"(offload_optimizer with "device": "cpu")";
  if (!on_cpu && plan.weight_tier == Tier::kDevice)
    return R"(stage 3 and offload_param with "device": "cpu")";
  if (plan.optimizer_tier != Tier::kDisk) return R"(offload_optimizer with "device": "nvme")";
  if (plan.weight_tier != Tier::kDisk) return R"(stage 3 and offload_param with "device": "nvme")";
  return "a lower zeroshard.nvme_window_bytes";
}

}  // namespace

void explain_if_out_of_memory(const OwnedModel& model) {
  const auto advice = [&] {
    const EngineStats held = stats_of(model);
    return text(
        "Rank ", rank(), " has peaked at ", held.peak_memory_bytes >> 20, " MiB, and holds ",
        held.weight_bytes >> 20, " MiB of weights, ", held.gradient_bytes >> 20,
        " of gradients and ", held.optimizer_bytes >> 20, " of optimizer state, of which ",
        held.offloaded_bytes >> 20,
        " are offloaded. Try a smaller micro-batch, activation checkpointing, or ",
        next_setting(model.plan(), model.groups().device().is_cpu(), model.groups().data.size()),
        ".");
  };
  try {
    throw;
  } catch (c10::Error& error) {
    if (is_out_of_memory(error)) error.add_context(advice());
  } catch (const Error& error) {
    if (is_out_of_memory(error)) fail(error.what(), " ", advice());
  } catch (...) {  // NOLINT(bugprone-empty-catch): the caller throws it again.
  }
}

EngineStats stats_of(const OwnedModel& model) {
  const auto bytes = [](const at::Tensor& tensor) { return LocalVector(tensor).bytes(); };
  const PlainTensors plain;
  EngineStats stats{.peak_memory_bytes = peak_memory_bytes(model.groups().device())};
  const auto add_offloaded = [&](Tier tier, int64_t size) {
    if (tier != Tier::kDevice) stats.offloaded_bytes += size;
    if (tier == Tier::kDisk) stats.disk.bytes += size;
  };
  for (const ParameterState& state : model.parameters()) {
    if (!state.sharded) continue;  // The constructor has failed before it came to this parameter.
    const LocalVector& shard = state.sharded->store().padded();
    const at::Tensor& unsharded = state.sharded->padded_unsharded();
    const bool persistent = state.sharded->residency() == ShardedParameter::Residency::kPersistent;
    const int64_t optimizer = state.optimizer.bytes();
    stats.weight_bytes += persistent ? bytes(unsharded) : shard.bytes();
    stats.gradient_bytes += state.gradient.reduced.bytes() + bytes(state.gradient.unreduced) +
                            bytes(state.gradient.unreduced_experts);
    stats.optimizer_bytes += optimizer;
    add_offloaded(state.sharded->spec().tier(), shard.bytes());
    add_offloaded(model.plan().optimizer_tier, optimizer + state.gradient.reduced.bytes());
    if (!persistent && !unsharded.is_same(shard.tensor())) stats.gathered_bytes += bytes(unsharded);
  }
  for (const SwapFile* file : model.swap_files()) {
    stats.disk.bytes_read += file->traffic().bytes_read;
    stats.disk.bytes_written += file->traffic().bytes_written;
    stats.disk.busy_seconds += file->traffic().busy_seconds;
    stats.disk.waiting_seconds += file->traffic().waiting_seconds;
  }
  // Several of these may be the same group, which must count once.
  const ProcessGroups& own = model.groups();
  std::set<const Group*> groups{&own.all, &own.tensor, &own.data, &own.shard, &own.replica};
  for (const auto& [degree, experts] : own.expert_groups)
    groups.insert({&experts.dispatch, &experts.holders});
  for (const Group* group : groups) {
    stats.collectives += group->collectives();
    stats.bytes_sent += group->bytes_sent();
  }
  return stats;
}

}  // namespace zeroshard
