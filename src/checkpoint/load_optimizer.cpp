#include "checkpoint/load_optimizer.h"

#include <ATen/ATen.h>

#include "checkpoint/contents.h"
#include "checkpoint/file_share.h"

namespace zeroshard {
namespace {

LocalVector moment_of(const OptimizerTarget& target, const std::string& key) {
  const auto found = std::ranges::find(target.moments, key, &NamedVectors::value_type::first);
  return found != target.moments.end() ? found->second : LocalVector();
}

}  // namespace

OptimizerLoad::OptimizerLoad(const WeightSource& source, std::vector<OptimizerTarget> targets)
    : targets_(std::move(targets)) {
  CheckpointReader& reader = *source.checkpoint;
  for (StoredTensor& tensor : reader.tensors(/*optimizer=*/true))
    saved_.emplace(tensor.name, std::move(tensor));
  for (const Manifest::Tensor& tensor : reader.manifest().tensors) {
    if (tensor.value) scalars_[tensor.name] = *tensor.value;
  }
  std::vector<Need> needs;
  for (const OptimizerTarget& target : targets_) {
    const ShardLayout& layout = target.layout;
    for (const auto& [key, tensor] : saved_for(target)) {
      bytes_ += tensor->bytes();
      if (target.owner) {
        const bool reads = *target.owner == layout.groups->all.rank();
        needs.push_back({tensor->name, {0, reads ? tensor->numel() : 0}, Split{tensor->shape}});
      } else if (scalars_.contains(tensor->name)) {
        // Rank 0 checks the file's copy of a scalar too, so that damage there is also reported.
        needs.push_back({tensor->name, {0, layout.groups->all.rank() == 0 ? 1 : 0}});
      } else if (tensor->shape == layout.slice().shape) {
        needs.push_back({tensor->name, FileShare(layout).range, layout.slice()});
      } else {
        fail(source.path, ": ", tensor->name,
             " has a shape that this optimizer does not keep. Use the same optimizer, or load with "
             "weights_only.");
      }
    }
  }
  reader.require_files(needs);
  for (const OptimizerTarget& target : targets_) read_early(target);
  reader.verify(needs);
}

std::vector<std::pair<std::string, const StoredTensor*>> OptimizerLoad::saved_for(
    const OptimizerTarget& target) const {
  std::vector<std::pair<std::string, const StoredTensor*>> found;
  const std::string prefix = optimizer_prefix(target.name);
  for (auto it = saved_.lower_bound(prefix); it != saved_.end() && it->first.starts_with(prefix);
       ++it)
    found.emplace_back(it->first.substr(prefix.size()), &it->second);
  return found;
}

/// Moments that are all zeros can be reset if the load fails. They are therefore verified and
/// loaded in one pass, which saves reading their files twice. Replicas cannot do this: they read
/// collectively, and a collective must wait until no rank can fail any more.
void OptimizerLoad::read_early(const OptimizerTarget& target) {
  if (!target.moments_are_zero || target.layout.groups->replica.size() > 1) return;
  for (const auto& [key, tensor] : saved_for(target)) {
    const LocalVector moment = moment_of(target, key);
    if (!moment.defined() || scalars_.contains(tensor->name)) continue;
    early_.moments[tensor] = moment;
    read_shard(*tensor, target.layout, moment);
  }
}

NamedVectors OptimizerLoad::read(const OptimizerTarget& target) {
  NamedVectors state;
  for (const auto& [key, tensor] : saved_for(target)) {
    if (target.owner) {
      if (*target.owner == target.layout.groups->all.rank())
        state.emplace_back(key, read_whole(*tensor));
      continue;
    }
    if (const auto scalar = scalars_.find(tensor->name); scalar != scalars_.end()) {
      state.emplace_back(key, at::scalar_tensor(scalar->second, tensor->dtype));
      continue;
    }
    const LocalVector moment = moment_of(target, key);
    state.emplace_back(key, moment.defined() ? moment : at::empty_like(target.weight));
    const bool was_read_early = early_.moments.erase(tensor) > 0;
    if (!was_read_early) read_shard(*tensor, target.layout, state.back().second);
  }
  return state;
}

void OptimizerLoad::commit(const LoadFailures& failures, const Restore& restore,
                           const Progress& progress) {
  for (auto& [name, tensor] : saved_) failures.watch(tensor);
  int64_t done = 0;
  for (size_t i = 0; i < targets_.size(); ++i) {
    restore(i, read(targets_[i]));
    for (const auto& [key, tensor] : saved_for(targets_[i])) done += tensor->bytes();
    progress(done, bytes_);
  }
}

}  // namespace zeroshard
