#include "parameter/relay.h"

#include <numeric>

#include <ATen/ATen.h>

#include "base/plain_tensors.h"

namespace zeroshard {
namespace {

/// For each rank, the vectors that travel to it or from it.
using Parcels = std::vector<std::vector<at::Tensor>>;

/// Whether the owner takes its values from this rank, and not from another with the same range.
bool supplies_owner(const Relayed& tensor, int rank) {
  const ProcessGroups& groups = *tensor.layout->groups;
  const auto replica = [&](int each) { return groups.data_rank_of(each) / groups.shard.size(); };
  return replica(rank) == replica(tensor.owner) &&
         (tensor.layout->split ||
          groups.tensor_rank_of(rank) == groups.tensor_rank_of(tensor.owner));
}

/// Appends the parts of the contiguous tensor `whole` that make up the range of `rank`.
void add_range_of(int rank, const ShardLayout& layout, const at::Tensor& whole,
                  std::vector<at::Tensor>& parts) {
  const ProcessGroups& groups = *layout.groups;
  const Split theirs = layout.slice().for_rank(layout.split ? groups.tensor_rank_of(rank) : 0);
  const int64_t numel = element_count(theirs.slice_shape());
  const Range range = Partition{numel, layout.common_chunk(), groups.shard.size()}.range(
      groups.data_rank_of(rank) % groups.shard.size());
  theirs.for_each_run(range, [&](Range run) { parts.push_back(slice(whole.view(-1), run)); });
}

/// Returns the vectors as bytes, all in one list, and counts each rank's bytes.
std::vector<at::Tensor> as_bytes(const Parcels& parcels, std::vector<int64_t>& counts) {
  std::vector<at::Tensor> all;
  for (const std::vector<at::Tensor>& parcel : parcels) {
    int64_t& count = counts.emplace_back();
    for (const at::Tensor& part : parcel) {
      if (part.numel() > 0) count += all.emplace_back(part.view(at::kByte)).numel();
    }
  }
  return all;
}

void exchange_parcels(Group& group, Parcels& received, Parcels& sent, const std::string& label) {
  const auto own = static_cast<size_t>(group.rank());
  const auto options = at::TensorOptions(at::kByte).device(group.device());
  // What stays on this rank needs no buffer. One side may have it in more parts than the other.
  const std::vector<at::Tensor> kept = std::exchange(sent[own], {});
  auto source = kept.begin();
  int64_t used = 0;
  for (at::Tensor target : std::exchange(received[own], {})) {
    while (target.numel() > 0) {
      for (; used == source->numel(); used = 0) ++source;
      const int64_t count = std::min(target.numel(), source->numel() - used);
      target.narrow(0, 0, count).copy_(source->narrow(0, std::exchange(used, used + count), count));
      target = target.slice(0, count);
    }
  }
  std::vector<int64_t> sent_bytes;
  std::vector<int64_t> received_bytes;
  const std::vector<at::Tensor> inputs = as_bytes(sent, sent_bytes);
  const std::vector<at::Tensor> outputs = as_bytes(received, received_bytes);
  const at::Tensor output =
      at::empty({std::reduce(received_bytes.begin(), received_bytes.end())}, options);
  group
      .all_to_all(output, inputs.empty() ? at::empty({0}, options) : at::cat(inputs),
                  received_bytes, sent_bytes, label)
      .wait();
  for (int64_t done = 0; const at::Tensor& part : outputs)
    part.copy_(output.narrow(0, std::exchange(done, done + part.numel()), part.numel()));
}

}  // namespace

std::vector<at::Tensor> send_to_owners(std::span<const Relayed> tensors,
                                       const std::vector<at::Tensor>& shards,
                                       const std::string& label) {
  const PlainTensors plain;
  Group& group = tensors.front().layout->groups->all;
  Parcels sent(group.size());
  Parcels received(group.size());
  std::vector<at::Tensor> wholes(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [layout, dtype, owner] = tensors[i];
    if (supplies_owner(tensors[i], group.rank()))
      sent[owner].push_back(shards[i].to(group.device(), dtype));
    if (owner != group.rank()) continue;
    wholes[i] = at::empty(layout->slice().shape, at::TensorOptions(dtype).device(group.device()));
    for (int rank = 0; rank < group.size(); ++rank) {
      if (supplies_owner(tensors[i], rank)) add_range_of(rank, *layout, wholes[i], received[rank]);
    }
  }
  exchange_parcels(group, received, sent, label);
  return wholes;
}

std::vector<at::Tensor> return_from_owners(std::span<const Relayed> tensors,
                                           const std::vector<at::Tensor>& wholes,
                                           const std::string& label) {
  const PlainTensors plain;
  Group& group = tensors.front().layout->groups->all;
  Parcels sent(group.size());
  Parcels received(group.size());
  std::vector<at::Tensor> shards;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [layout, dtype, owner] = tensors[i];
    received[owner].push_back(shards.emplace_back(
        at::empty({layout->range().size()}, at::TensorOptions(dtype).device(group.device()))));
    if (owner != group.rank()) continue;
    const at::Tensor whole = wholes[i].to(group.device(), dtype).contiguous();
    for (int rank = 0; rank < group.size(); ++rank) add_range_of(rank, *layout, whole, sent[rank]);
  }
  exchange_parcels(group, received, sent, label);
  return shards;
}

}  // namespace zeroshard
