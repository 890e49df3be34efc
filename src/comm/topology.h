#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include <zeroshard/mesh.h>

#include "base/memory.h"
#include "base/side_stream.h"
#include "comm/group.h"

namespace zeroshard {

/// A mesh connected on one device. Like groups, topologies live until the process exits.
struct Topology {
  Topology(Group& all, Group& shard, Group& replica, Mesh::Impl& mesh)
      : all(all), shard(shard), replica(replica), mesh(mesh), copies(all.device()) {}

  at::Device device() const { return all.device(); }

  Group& all;      // Every rank that holds a part of the model.
  Group& shard;    // The ranks among which each parameter is cut.
  Group& replica;  // The ranks that hold the same shard as this one.
  Mesh::Impl& mesh;
  SideStream copies;
  std::shared_ptr<BufferPool> pool = std::make_shared<BufferPool>(device());
};

struct Mesh::Impl {
  /// Connects on first use, which is collective. `replicated` gives every rank the whole of each
  /// parameter, as at stage 0.
  Topology& topology(at::Device device, bool replicated = false);

  std::vector<int> members;     // Job ranks.
  Group* connection = nullptr;  // If set, used in place of the job's own group of `members`.
  std::atomic<int64_t> next_parameter_id = 0;
  std::mutex mutex;
  std::list<Group> solitary_groups;
  std::map<std::pair<std::string, bool>, Topology> topologies;
};

/// `wanted` with its index filled in, or the rank's default device.
at::Device resolve_device(std::optional<at::Device> wanted);

}  // namespace zeroshard
