// What an engine holds and has sent, measured on its tensors and groups.

#include <set>

#include "base/plain_tensors.h"
#include "device/peak_memory.h"
#include "engine/state.h"

namespace zeroshard {

EngineStats Engine::State::stats() const {
  const auto bytes = [](const at::Tensor& tensor) {
    return tensor.defined() ? static_cast<int64_t>(tensor.nbytes()) : 0;
  };
  const PlainTensors plain;
  EngineStats stats{.peak_memory_bytes = peak_memory_bytes(device())};
  for (const ParameterState& state : parameters_) {
    const at::Tensor& shard = state.sharded->padded_shard();
    const at::Tensor& unsharded = state.sharded->padded_unsharded();
    const bool persistent = state.sharded->residency() == ShardedParameter::Residency::kPersistent;
    int64_t optimizer = bytes(state.optimizer.master);
    for (const auto& [name, values] : state.optimizer.by_name())
      optimizer += values.dim() > 0 ? bytes(values) : 0;
    stats.weight_bytes += bytes(persistent ? unsharded : shard);
    stats.gradient_bytes += bytes(state.gradient.reduced) + bytes(state.gradient.unreduced);
    stats.optimizer_bytes += optimizer;
    if (state.sharded->spec().offloaded) stats.offloaded_bytes += bytes(shard);
    if (plan_.optimizer_tier == Tier::kHost)
      stats.offloaded_bytes += optimizer + bytes(state.gradient.reduced);
    if (!persistent && !unsharded.is_same(shard)) stats.gathered_bytes += bytes(unsharded);
  }
  // Several of these may be the same group, which must count once.
  for (const Group* group : std::set<const Group*>{&groups_.all, &groups_.tensor, &groups_.data,
                                                   &groups_.shard, &groups_.replica}) {
    stats.collectives += group->collectives();
    stats.bytes_sent += group->bytes_sent();
  }
  return stats;
}

}  // namespace zeroshard
