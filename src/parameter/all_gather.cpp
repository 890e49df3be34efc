#include "parameter/all_gather.h"

#include "base/plain_tensors.h"

namespace zeroshard {
namespace {

at::Tensor buffer_for(const ShardedParameter& parameter, Buffers buffers) {
  if (parameter.padded_unsharded().defined()) return parameter.padded_unsharded();
  // A shard that is the whole parameter, and is on the device, serves as the buffer itself.
  if (parameter.groups().shard.size() == 1 && !parameter.spec().offloaded)
    return parameter.padded_shard();
  const int64_t numel = parameter.layout().partition.padded();
  return buffers == Buffers::kRecycled ? parameter.groups().pool->take(numel, parameter.dtype())
                                       : allocate(numel, parameter.dtype(), parameter.device());
}

}  // namespace

void AllGather::wait() {
  if (buffers_.empty()) return;
  const auto home = stream_.enter();
  upload_.reset();
  pending_.wait();
  buffers_.clear();
}

void AllGather::start_together(Parameters parameters, std::span<const at::Tensor> buffers) {
  const ShardedParameter& first = *parameters.front();
  Group& group = first.groups().shard;
  const auto gather = std::make_shared<AllGather>(first.device());
  gather->buffers_.assign(buffers.begin(), buffers.end());
  const auto launch = [&] {
    std::vector<at::Tensor> shards;
    for (size_t i = 0; i < parameters.size(); ++i) {
      at::Tensor& own = shards.emplace_back(parameters[i]->padded_shard());
      if (first.spec().offloaded)
        own = buffers[i]
                  .narrow(0, group.rank() * own.numel(), own.numel())
                  .copy_(own, /*non_blocking=*/true);
    }
    gather->pending_ =
        group.all_gather_coalesced(gather->buffers_, shards, "gather " + label_of(parameters));
  };
  // Offloaded shards go through the side stream, so that their upload overlaps the computation.
  if (first.spec().offloaded) {
    gather->upload_.emplace(first.device(), first.groups().uploads.run(launch));
  } else {
    launch();
  }
  for (size_t i = 0; i < parameters.size(); ++i) parameters[i]->begin_unshard(buffers[i], gather);
}

void AllGather::start(Parameters parameters, Buffers buffers) {
  const PlainTensors plain;
  // Allocate every buffer first, so that running out of memory leaves no parameter half gathered.
  std::vector<at::Tensor> allocated;
  allocated.reserve(parameters.size());
  for (const ParameterPtr& parameter : parameters)
    allocated.push_back(buffer_for(*parameter, buffers));

  std::vector<ParameterPtr> batch;
  std::vector<at::Tensor> batch_buffers;
  const auto start_batch = [&] {
    if (!batch.empty()) start_together(batch, batch_buffers);
    batch.clear();
    batch_buffers.clear();
  };
  for (size_t i = 0; i < parameters.size(); ++i) {
    const ParameterPtr& parameter = parameters[i];
    if (parameter->numel() == 0 || allocated[i].is_same(parameter->padded_shard())) {
      parameter->begin_unshard(allocated[i], nullptr);
      continue;
    }
    const ShardingSpec& spec = (batch.empty() ? parameter : batch.front())->spec();
    if (spec.groups != parameter->spec().groups || spec.offloaded != parameter->spec().offloaded ||
        batch.size() == kMostCoalesced)
      start_batch();
    batch.push_back(parameter);
    batch_buffers.push_back(allocated[i]);
  }
  start_batch();
}

}  // namespace zeroshard
