#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include <zeroshard/mesh.h>

#include "comm/group.h"
#include "device/memory.h"
#include "device/stopwatch.h"
#include "device/streams.h"

namespace zeroshard {

/// A mesh connected on one device. Like groups, connected live until the process exits.
///
/// The rank's index in `all` is (replica x shard.size() + shard) x tensor.size() + tensor, so that
/// the ranks that talk most are neighbours.
struct ProcessGroups {
  at::Device device() const { return all.device(); }

  Mesh::Impl& mesh;
  Group& all;      // Every rank that holds a part of the model.
  Group& tensor;   // The ranks that take the same batch, each with its slice of split parameters.
  Group& data;     // The ranks that have the same slices as this one. The next two divide it.
  Group& shard;    // The ranks among which each parameter is cut.
  Group& replica;  // The ranks that hold the same shard as this one.
  SideStream copies{device()};
  std::shared_ptr<BufferPool> pool = std::make_shared<BufferPool>(device());
  Stopwatch stopwatch{device()};
};

struct Mesh::Impl {
  /// Connects on first use, which is collective. Each parameter is cut among `shard_size` ranks, by
  /// default all those of the data axis.
  ProcessGroups& groups(at::Device device, std::optional<int> shard_size = std::nullopt);
  Mesh handle() { return Mesh({std::shared_ptr<void>(), this}); }

  std::vector<int> members;  // Consecutive job ranks.
  int tensor_size = 1;
  Group* connection = nullptr;  // If set, used in place of the job's own group of `members`.
  std::atomic<int64_t> next_parameter_id = 0;
  std::mutex mutex;
  std::list<Group> solitary_groups;
  std::map<std::pair<std::string, int>, ProcessGroups> connected;
};

/// `wanted` with its index filled in, or the rank's default device.
at::Device resolve_device(std::optional<at::Device> wanted);

}  // namespace zeroshard
