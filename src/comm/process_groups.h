#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include <zeroshard/mesh.h>

#include "comm/group.h"
#include "device/memory.h"
#include "device/streams.h"

namespace zeroshard {

/// The expert axis, which lies within the shard group. A stack of experts is sharded as any other
/// parameter is, so the shards of consecutive ranks make up whole experts.
struct ExpertGroups {
  /// One rank for each part of the experts. Tokens travel between these.
  Group& dispatch;
  /// The ranks whose shards make up this rank's experts.
  Group& holders;
};

/// This rank's process groups for one mesh, one device and one shard size. Each sharded parameter
/// names its own ProcessGroups. Like the groups themselves, they live until the process exits.
///
/// A rank's index in `all` is (replica x shard.size() + shard) x tensor.size() + tensor, so that
/// the ranks that exchange the most data are neighbours.
struct ProcessGroups {
  at::Device device() const { return all.device(); }
  /// The index in `tensor` of the rank whose index in `all` is `rank`.
  int tensor_rank_of(int rank) const { return rank % tensor.size(); }
  /// The index in `data` of the rank whose index in `all` is `rank`.
  int data_rank_of(int rank) const { return rank / tensor.size(); }
  /// The inverse of those two.
  int rank_of(int data_rank, int tensor_rank) const {
    return data_rank * tensor.size() + tensor_rank;
  }

  // The first call for a degree connects the groups, and is collective.
  const ExpertGroups& experts(int degree);
  /// The neighbours in `data` that divide one batch's sequences.
  Group& sequence(int degree);

  Mesh::Impl& mesh;
  /// Every rank of the mesh.
  Group& all;
  /// The tensor-parallel ranks. They take the same batch, and each holds a different slice.
  Group& tensor;
  /// The data-parallel ranks. They take different tokens, and hold the same slices as this rank.
  /// The size of this group is the product of the sizes of the next two.
  Group& data;
  /// The data-parallel ranks among which one copy of a parameter is sharded.
  Group& shard;
  /// The data-parallel ranks that hold the same shard as this rank, as under hybrid sharding.
  Group& replica;

  /// The stream on which offloaded weights are copied to the device.
  SideStream uploads{device()};
  /// The stream for what follows a reduce-scatter: the sum over the replicas, and storing the
  /// result.
  SideStream reductions{device()};
  /// The buffers that gathers and reductions use again on every step.
  std::shared_ptr<BufferPool> pool = std::make_shared<BufferPool>(device());
  std::map<int, ExpertGroups> expert_groups{};  // By their degree.
  std::map<int, Group*> sequence_groups{};
};

struct Mesh::Impl {
  /// Returns the groups that shard each parameter among `shard_size` ranks, by default all the
  /// data-parallel ones. The first call for a device and a size connects the groups, and is
  /// collective.
  ProcessGroups& groups(at::Device device, std::optional<int> shard_size = std::nullopt);
  /// Collective among its members. The group of `count` ranks of `all`, `stride` apart, that
  /// includes this rank. The caller holds `mutex`.
  Group& subgroup(Group& all, int stride, int count);
  /// A public handle, which need not own this object because meshes are never freed.
  Mesh handle(int sequence_size = 1) {
    return Mesh({std::shared_ptr<void>(), this}, sequence_size);
  }
  /// Whether an engine lives on the mesh.
  bool is_training() const { return engines.use_count() > 1; }

  std::vector<int> members;  // Consecutive ranks of the job.
  int tensor_size = 1;
  Group* connection = nullptr;  // If set, this group is used in place of the job's for `members`.
  std::atomic<int64_t> next_parameter_id = 0;
  const std::shared_ptr<bool> engines = std::make_shared<bool>();  // Each engine holds a copy.
  std::mutex mutex;
  std::list<Group> solitary_groups;  // The groups whose only member is this rank.
  std::map<std::pair<std::string, int>, ProcessGroups> connected;  // By device and shard size.
};

/// Returns `wanted` with its index filled in, or the rank's default device if `wanted` is empty.
at::Device resolve_device(std::optional<at::Device> wanted);

}  // namespace zeroshard
