#include "parameter/full_tensor.h"

#include <ATen/ATen.h>

#include "base/plain_tensors.h"

namespace zeroshard {
namespace {

void fill_padded(const at::Tensor& chunk, const LocalVector& local) {
  LocalVector(chunk.narrow(0, 0, local.numel())).copy_from(local);
  slice(chunk, {local.numel(), chunk.numel()}).zero_();
}

/// Gathers the same piece of every rank's chunk at a time, so that the tensor is in memory once.
at::Tensor gather_split(const FullTensorRequest& request) {
  constexpr int64_t kGatheredAtOnce = int64_t{1} << 23;
  const auto& [layout, local, dtype, what] = request;
  const Split split = layout.slice();
  Group& shards = layout.groups->shard;
  const int64_t chunk = layout.common_chunk();
  const int64_t most = std::max<int64_t>(1, kGatheredAtOnce / shards.size() / split.ranks);
  const at::Tensor whole = allocate(element_count(split.shape), dtype, shards.device());
  for (int64_t first = 0; first < chunk; first += most) {
    const int64_t count = std::min(most, chunk - first);
    const at::Tensor pieces = at::empty({split.ranks, shards.size(), count}, whole.options());
    const at::Tensor own = pieces[split.rank];
    fill_padded(
        own[shards.rank()],
        local[Range{0, local.numel()}.intersect({std::min(first, local.numel()), first + count})]);
    shards.all_gather(own.view(-1), own[shards.rank()], "gather " + what).wait();
    layout.groups->tensor.all_gather(pieces.view(-1), own.view(-1), "join the slices of " + what)
        .wait();
    for (int rank = 0; rank < split.ranks * shards.size(); ++rank) {
      const Split theirs = split.for_rank(rank / shards.size());
      const int64_t begin = rank % shards.size() * chunk + first;
      const Range range =
          Range{begin, begin + count}.intersect({0, element_count(theirs.slice_shape())});
      at::Tensor rest = pieces.view({-1, count})[rank];
      theirs.for_each_run(range, [&](Range run) {
        slice(whole, run).copy_(rest.narrow(0, 0, run.size()));
        rest = rest.slice(0, run.size());
      });
    }
  }
  return whole.view(split.shape);
}

}  // namespace

at::Tensor gather_slice(const ShardLayout& layout, const LocalVector& local,
                        const std::string& what) {
  const PlainTensors plain;
  Group& group = layout.groups->shard;
  const int64_t chunk = layout.partition.chunk;
  const at::Tensor all = allocate(layout.partition.padded(), local.dtype(), group.device());
  const at::Tensor own = all.narrow(0, group.rank() * chunk, chunk);
  fill_padded(own, local);
  group.all_gather(all, own, "gather " + what).wait();
  return all.narrow(0, 0, layout.partition.numel);
}

std::vector<at::Tensor> gather_full_tensors(const std::vector<FullTensorRequest>& requests) {
  const PlainTensors plain;
  std::vector<at::Tensor> results;
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> inputs;
  for (size_t i = 0; i < requests.size(); ++i) {
    const auto& [layout, local, dtype, what] = requests[i];
    Group& group = layout.groups->shard;
    if (layout.split) {
      results.push_back(gather_split(requests[i]));
    } else {
      const int64_t chunk = layout.partition.chunk;
      const at::Tensor& all =
          outputs.emplace_back(allocate(layout.partition.padded(), dtype, group.device()));
      fill_padded(inputs.emplace_back(all.narrow(0, group.rank() * chunk, chunk)), local);
      results.push_back(all.narrow(0, 0, layout.partition.numel).view(layout.shape));
    }
    // Neighbours that have the same ranks share one collective.
    if (i + 1 < requests.size() && &requests[i + 1].layout.groups->shard == &group) continue;
    group
        .all_gather_coalesced(std::exchange(outputs, {}), std::exchange(inputs, {}),
                              "gather " + what)
        .wait();
  }
  return results;
}

at::Tensor gather_full_tensor(const ShardLayout& layout, const LocalVector& local,
                              const std::string& what) {
  return gather_full_tensors({{layout, local, local.dtype(), what}}).front();
}

at::Tensor join(const Split& split, Group& group, const at::Tensor& own, const std::string& what) {
  const PlainTensors plain;
  const at::Tensor slices = at::empty({split.ranks, split.chunk(1)}, own.options());
  slices[split.rank].narrow(0, 0, own.numel()).view_as(own).copy_(own);
  slice(slices[split.rank], {own.numel(), slices.size(1)}).zero_();
  group.all_gather(slices.view(-1), slices[split.rank], "join the slices of " + what).wait();
  const at::Tensor unsplit = at::empty(split.shape, own.options());
  for (int rank = 0; rank < split.ranks && unsplit.numel() > 0; ++rank) {
    const at::Tensor place = view_of_slice(split.for_rank(rank), unsplit);
    place.copy_(slices[rank].narrow(0, 0, place.numel()).view_as(place));
  }
  return unsplit;
}

at::Tensor view_of_slice(const Split& split, const at::Tensor& unsplit) {
  if (split.ranks == 1) return unsplit;
  return unsplit.view({-1, split.width()}).narrow(1, split.columns().begin, split.columns().size());
}

}  // namespace zeroshard
