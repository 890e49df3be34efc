#pragma once

#include <optional>

#include "base/split.h"
#include "comm/process_groups.h"

namespace zeroshard {

/// How a tensor is to be sharded if it turns out to be a parameter. A scope gives its spec to the
/// tensors that are made in it, and an engine may give a parameter another one.
struct ShardingSpec {
  ProcessGroups* groups = nullptr;
  /// If empty, the parameter has the dtype that its constructor gave it.
  std::optional<at::ScalarType> dtype;
  /// If true, an engine's precision does not override `dtype`.
  bool keeps_dtype = false;
  /// If false, no engine will keep fp32 master weights, so unrounded values need not be kept for
  /// one.
  bool expects_masters = true;
  /// If true, the shard lives in pinned host memory, and is uploaded for each gather.
  bool offloaded = false;
  /// If set, the parameter is this rank's tensor-parallel slice of a larger tensor.
  std::optional<Split> split;
};

/// Which elements of a tensor each rank holds. The layout of a parameter also describes its master
/// weights, its gradient and its optimizer state.
struct ShardLayout {
  /// The elements that this rank holds.
  Range range() const { return partition.range(groups->shard.rank()); }
  /// This rank's tensor-parallel slice, which is the whole tensor if the tensor is not split.
  Split slice() const { return split.value_or(Split{shape}); }

  ProcessGroups* groups = nullptr;
  Shape shape;  // Of the slice, if the tensor is split.
  std::optional<Split> split;
  Partition partition;
};

}  // namespace zeroshard
