#include "model/model_backup.h"

#include <ATen/ATen.h>

#include "base/plain_tensors.h"
#include "dispatch/adopt.h"
#include "parameter/materialize.h"

namespace zeroshard {

void ModelBackup::add(const ModelParameter& parameter, const ShardingSpec& spec) {
  const at::Tensor& first = parameter.leaves.front();
  const ManagedStorage* storage = ManagedStorage::of(first);
  // A frozen parameter from a scope is not sharded yet. Shard it now, as its scope would have.
  if (storage != nullptr && storage->may_become_parameter() && storage->is_filled_by(first))
    adopt(first, spec);
  ShardedParameter* sharded = ShardedParameter::of(first);
  if (sharded != nullptr && sharded->owner() != nullptr) return;
  if (sharded != nullptr) {
    // Recorded writes would change the shard's memory, which the backup shares.
    if (sharded->store().padded().defined()) materialize(std::array{sharded->share()});
    sharded_.emplace_back(sharded->share(), sharded->backup());
  }
  const PlainTensors plain;
  // Sharding takes the memory away from an ordinary ManagedStorage, so that case needs a copy.
  const bool loses_memory =
      storage != nullptr && storage->kind() == ManagedStorage::Kind::kOrdinary;
  const at::Tensor data = loses_memory ? first.clone() : first.variable_data();
  for (const at::Tensor& leaf : parameter.leaves) tensors_.emplace_back(leaf, data);
}

void ModelBackup::add(const NamedTensors& buffers) {
  const PlainTensors plain;
  for (const auto& [name, buffer] : buffers) tensors_.emplace_back(buffer, buffer.variable_data());
}

void ModelBackup::restore() const {
  const PlainTensors plain;
  for (const auto& [parameter, backup] : sharded_) parameter->restore(backup);
  for (const auto& [tensor, data] : tensors_) tensor.set_data(data);
}

}  // namespace zeroshard
