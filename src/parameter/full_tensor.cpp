#include "parameter/full_tensor.h"

#include <ATen/ATen.h>

#include "base/plain_tensors.h"

namespace zeroshard {

at::Tensor gather_slice(const ShardLayout& layout, const LocalVector& local,
                        const std::string& what) {
  const PlainTensors plain;
  Group& group = layout.groups->shard;
  const int64_t chunk = layout.partition.chunk;
  const at::Tensor all = allocate(layout.partition.padded(), local.dtype(), group.device());
  const at::Tensor own = all.narrow(0, group.rank() * chunk, chunk);
  LocalVector(own.narrow(0, 0, local.numel())).copy_from(local);
  slice(own, {local.numel(), chunk}).zero_();
  group.all_gather(all, own, "gather " + what).wait();
  return all.narrow(0, 0, layout.partition.numel);
}

at::Tensor gather_full_tensor(const ShardLayout& layout, const LocalVector& local,
                              const std::string& what) {
  const PlainTensors plain;
  const at::Tensor own = gather_slice(layout, local, what).view(layout.shape);
  return layout.split ? join(*layout.split, layout.groups->tensor, own, what) : own;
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
