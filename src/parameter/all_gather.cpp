#include "parameter/all_gather.h"

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/plain_tensors.h"

namespace zeroshard {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kLargestPack = int64_t{16} << 20;

int64_t chunk_bytes(const ShardedParameter& parameter) {
  return static_cast<int64_t>(parameter.padded_shard().nbytes());
}

at::Tensor new_buffer(ProcessGroups& groups, int64_t numel, at::ScalarType dtype, Buffers buffers) {
  return buffers == Buffers::kRecycled ? groups.pool->take(numel, dtype)
                                       : allocate(numel, dtype, groups.device());
}

at::Tensor buffer_for(const ShardedParameter& parameter, Buffers buffers) {
  if (parameter.padded_unsharded().defined()) return parameter.padded_unsharded();
  // A shard that is the whole parameter, and is on the device, serves as the buffer itself.
  if (parameter.groups().shard.size() == 1 && !parameter.spec().offloaded)
    return parameter.padded_shard();
  return new_buffer(parameter.groups(), parameter.layout().partition.padded(), parameter.dtype(),
                    buffers);
}

}  // namespace

void AllGather::wait() {
  const auto home = stream_.enter();
  upload_.reset();
  pending_.wait();
  if (!places_.empty()) at::_foreach_copy_(places_, received_);
  sent_.reset();
  received_.clear();
  places_.clear();
}

/// For an offloaded parameter, `work` runs on the side stream, so that the upload of the shard
/// overlaps the computation.
template <typename Work>
void AllGather::launch(const ShardedParameter& parameter, const Work& work) {
  if (!parameter.spec().offloaded) return work();
  upload_.emplace(parameter.device(), parameter.groups().copies.run(work));
}

void AllGather::start_direct(const Target& target) {
  ShardedParameter& parameter = *target.parameter;
  Group& group = parameter.groups().shard;
  const auto gather = std::make_shared<AllGather>(parameter.device());
  gather->launch(parameter, [&] {
    at::Tensor& own = gather->sent_ = parameter.padded_shard();
    if (parameter.spec().offloaded) {
      own = target.buffer.narrow(0, group.rank() * own.numel(), own.numel());
      own.copy_(parameter.padded_shard(), /*non_blocking=*/true);
    }
    gather->pending_ = group.all_gather(target.buffer, own, "gather " + parameter.label());
  });
  parameter.begin_unshard(target.buffer, gather);
}

// The packed buffer has a row for each rank, in which that rank's chunks lie side by side.
void AllGather::start_packed(std::span<const Target> pack, Buffers buffers) {
  ProcessGroups& groups = pack.front().parameter->groups();
  const int ranks = groups.shard.size();
  int64_t width = 0;
  for (const Target& target : pack) width += round_up(chunk_bytes(*target.parameter), kAlignment);

  const auto gather = std::make_shared<AllGather>(groups.device());
  const at::Tensor all = new_buffer(groups, width * ranks, at::kByte, buffers);
  const at::Tensor rows = all.view({ranks, width});
  gather->sent_ = rows[groups.shard.rank()];
  std::vector<ParameterPtr> parameters;
  std::vector<at::Tensor> own_columns;
  std::vector<at::Tensor> shards;
  int64_t offset = 0;
  // The label names only the first few parameters, so it also carries a hash of all their IDs.
  uint64_t ids = 0;
  for (const auto& [parameter, buffer] : pack) {
    const int64_t bytes = chunk_bytes(*parameter);
    parameters.push_back(parameter->share());
    own_columns.push_back(gather->sent_.narrow(0, offset, bytes));
    shards.push_back(parameter->padded_shard().view(at::kByte));
    gather->received_.push_back(rows.narrow(1, offset, bytes));
    gather->places_.push_back(buffer.view(at::kByte).view({ranks, bytes}));
    offset += round_up(bytes, kAlignment);
    ids = (ids * 31 + parameter->id()) % 999983;
  }
  gather->launch(*parameters.front(), [&] {
    at::_foreach_copy_(own_columns, shards, /*non_blocking=*/true);
    gather->pending_ = groups.shard.all_gather(all, gather->sent_,
                                               text("gather ", names_of(parameters), " #", ids));
  });
  for (const auto& [parameter, buffer] : pack) parameter->begin_unshard(buffer, gather);
}

void AllGather::start(Parameters parameters, Buffers buffers) {
  const PlainTensors plain;
  // Allocate every buffer first, so that running out of memory leaves no parameter half gathered.
  std::vector<Target> targets;
  targets.reserve(parameters.size());
  for (const ParameterPtr& parameter : parameters)
    targets.push_back({parameter.get(), buffer_for(*parameter, buffers)});

  std::vector<Target> pack;
  int64_t packed_bytes = 0;
  const auto start_pack = [&] {
    if (pack.size() == 1) start_direct(pack.front());
    if (pack.size() > 1) start_packed(pack, buffers);
    pack.clear();
    packed_bytes = 0;
  };
  for (Target& target : targets) {
    ShardedParameter& parameter = *target.parameter;
    if (parameter.numel() == 0 || target.buffer.is_same(parameter.padded_shard())) {
      parameter.begin_unshard(target.buffer, nullptr);
    } else if (!worth_packing(chunk_bytes(parameter), parameter.device())) {
      // The small parameters before this one may be needed sooner, so their pack must go first.
      start_pack();
      start_direct(target);
    } else {
      const ShardingSpec& first = (pack.empty() ? target : pack.front()).parameter->spec();
      const bool fits = first.groups == parameter.spec().groups &&
                        first.offloaded == parameter.spec().offloaded &&
                        packed_bytes < kLargestPack;
      if (!fits) start_pack();
      packed_bytes += chunk_bytes(parameter) * parameter.layout().partition.ranks;
      pack.push_back(std::move(target));
    }
  }
  start_pack();
}

}  // namespace zeroshard
