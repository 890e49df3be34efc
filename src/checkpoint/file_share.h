#pragma once

#include "device/local_vector.h"
#include "formats/stored_tensor.h"
#include "parameter/sharding_spec.h"

namespace zeroshard {

/// The part of its shard that this rank reads or writes. If several replicas hold the same shard,
/// as at stage 0 or under hybrid sharding, they divide the work. Otherwise the part is the whole
/// shard.
struct FileShare {
  explicit FileShare(const ShardLayout& layout);

  // The elements in a shard, and in one replica's part of it. Both are the same on all ranks.
  int64_t chunk;
  int64_t share;
  Range in_shard;  // This rank's part, counted from the start of its shard.
  Range range;     // The same part, counted from the start of its slice.
};

/// Collective among the replicas. Fills `local`, a vector over this rank's range, from the stored
/// tensor `unsplit`. Each replica reads only its own part, and gets the rest from the others.
void read_shard(const StoredTensor& unsplit, const ShardLayout& layout, const LocalVector& local);

/// Reads all of a stored tensor into host memory.
at::Tensor read_whole(const StoredTensor& tensor);

}  // namespace zeroshard
