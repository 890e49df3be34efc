#include "parameter/all_gather.h"

#include <ATen/ATen.h>

#include "base/plain_tensors.h"
#include "kernels/cuda.h"

namespace zeroshard {
namespace {

/// Whether this rank alone has the values. It may be computing with them, so they must not be
/// written again.
bool is_held_here(const ShardedParameter& parameter) {
  return parameter.padded_unsharded().defined() && !parameter.is_unsharded_everywhere();
}

at::Tensor buffer_for(const ShardedParameter& parameter, Buffers buffers) {
  if (parameter.is_unsharded_everywhere()) return parameter.padded_unsharded();
  const LocalVector& shard = parameter.store().padded();
  // A shard that is the whole parameter, and is on the device, serves as the buffer itself.
  if (parameter.groups().shard.size() == 1 && !parameter.spec().offloaded) return shard.tensor();
  const int64_t numel = shard.numel() * parameter.groups().shard.size();
  return buffers == Buffers::kRecycled ? parameter.groups().pool->take(numel, shard.dtype())
                                       : allocate(numel, shard.dtype(), parameter.device());
}

at::Tensor own_chunk(const at::Tensor& buffer, const Group& group) {
  const int64_t chunk = buffer.numel() / group.size();
  return buffer.narrow(0, group.rank() * chunk, chunk);
}

}  // namespace

void AllGather::wait() {
  if (buffers_.empty()) return;
  const auto home = stream_.enter();
  upload_.reset();
  pending_.wait();
  if (packed_.defined()) unpack();
  buffers_.clear();
  packed_.reset();
}

void AllGather::launch_packed(const std::vector<at::Tensor>& shards) {
  at::Tensor own = packed_[groups_.shard.rank()];
  std::vector<at::Tensor> bytes;
  int64_t offset = 0;
  for (const at::Tensor& shard : shards) {
    const int64_t count = bytes.emplace_back(shard.view(at::kByte)).numel();
    if (is_offloaded_) own.narrow(0, offset, count).copy_(bytes.back(), /*non_blocking=*/true);
    offset += count;
  }
  if (!is_offloaded_) at::cat_out(own, bytes);
  pending_ = groups_.shard.all_gather(packed_.view(-1), own, label_);
}

void AllGather::unpack() const {
  const PlainTensors plain;
  std::vector<at::Tensor> places;
  std::vector<int64_t> widths;
  widths.reserve(buffers_.size());
  for (const at::Tensor& buffer : buffers_)
    widths.push_back(
        places.emplace_back(buffer.view(at::kByte).view({packed_.size(0), -1})).size(1));
  at::split_with_sizes_copy_out(places, packed_, widths, 1);
}

void AllGather::launch() {
  if (is_launched()) return;
  for (const Transfer& read : reads_) read.wait();
  const PlainTensors plain;
  const auto home = stream_.enter();
  std::vector<at::Tensor> shards = std::exchange(shards_, {});
  if (shards.size() > 1 && !groups_.shard.coalesces()) {
    int64_t bytes = 0;
    for (const at::Tensor& buffer : buffers_) bytes += static_cast<int64_t>(buffer.nbytes());
    packed_ = allocate(bytes, at::kByte, groups_.device()).view({groups_.shard.size(), -1});
  }
  const auto gather = [&] {
    if (packed_.defined()) return launch_packed(shards);
    for (size_t i = 0; is_offloaded_ && i < shards.size(); ++i) {
      at::Tensor own = own_chunk(buffers_[i], groups_.shard);
      if (!shards[i].is_alias_of(own)) own.copy_(shards[i], /*non_blocking=*/true);
      shards[i] = std::move(own);
    }
    pending_ = groups_.shard.all_gather_coalesced(buffers_, shards, label_);
  };
  // Offloaded shards go through the side stream, so that their upload overlaps the computation.
  if (is_offloaded_) {
    upload_.emplace(groups_.device(), groups_.uploads.run(gather));
  } else {
    gather();
  }
}

void AllGather::start_together(Parameters parameters, std::span<const at::Tensor> buffers) {
  const ShardedParameter& first = *parameters.front();
  if (first.device().is_cuda() && cuda::library().is_capturing(first.device())) {
    fail("a CUDA graph would record the gather of ", first.label(),
         ", whose buffer moves from one use to the next. Run without CUDA graphs, or at stage 2.");
  }
  const auto gather = std::make_shared<AllGather>(first.groups());
  gather->buffers_.assign(buffers.begin(), buffers.end());
  gather->label_ = "gather " + label_of(parameters);
  gather->is_offloaded_ = first.spec().offloaded;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const LocalVector& shard = parameters[i]->store().padded();
    at::Tensor& place = gather->shards_.emplace_back(shard.tensor());
    if (!shard.is_on_disk()) continue;
    place = buffers[i].is_cpu() ? own_chunk(buffers[i], first.groups().shard)
                                : shard.backing()->staging(shard.numel(), shard.dtype());
    gather->reads_.push_back(shard.start_read(place));
  }
  if (gather->reads_.empty()) gather->launch();
  for (size_t i = 0; i < parameters.size(); ++i) {
    is_held_here(*parameters[i]) ? parameters[i]->begin_spare_gather(gather)
                                 : parameters[i]->begin_unshard(buffers[i], gather);
  }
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
    if (parameter->numel() == 0 || allocated[i].is_same(parameter->store().padded().tensor())) {
      is_held_here(*parameter) ? parameter->begin_spare_gather(nullptr)
                               : parameter->begin_unshard(allocated[i], nullptr);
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
