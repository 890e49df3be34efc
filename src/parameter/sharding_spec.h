#pragma once

#include <optional>

#include "base/split.h"
#include "comm/process_groups.h"
#include "config/plan.h"
#include "kernels/encoding_math.h"

namespace zeroshard {

class SwapFile;

/// How a tensor is to be sharded if it turns out to be a parameter. A scope gives its spec to the
/// tensors that are made in it, and an engine may give a parameter another one.
struct ShardingSpec {
  Tier tier() const { return swap ? Tier::kDisk : offloaded ? Tier::kHost : Tier::kDevice; }

  ProcessGroups* groups = nullptr;
  /// If empty, the parameter has the dtype that its constructor gave it.
  std::optional<at::ScalarType> dtype;
  /// If true, an engine's precision does not override `dtype`.
  bool keeps_dtype = false;
  /// If false, no engine will keep fp32 master weights, so unrounded values need not be kept for
  /// one.
  bool expects_masters = true;
  /// If true, an engine will keep fp32 master weights although it does not train the parameter.
  bool has_frozen_master = false;
  /// If true, the program says which tensors are parameters, as Python's modules do. Otherwise the
  /// only sign is that a tensor requires grad.
  bool is_declared = false;
  /// If true, ranks may initialize the parameter differently, and all get rank 0's values.
  bool follows_rank_0 = false;
  /// If true, the shard lives in pinned host memory or in `swap`, and is fetched for each gather.
  bool offloaded = false;
  std::shared_ptr<SwapFile> swap;
  /// How the parameter is to be kept if it turns out to be the frozen weight of a linear layer.
  Quantization quantize_frozen = Quantization::kNone;
  /// The config's limit on the weights that a KeepWeights guard keeps whole.
  std::optional<int64_t> generation_bytes;
  /// If set, the shard is kept and gathered in this encoding, and is decoded for each operation.
  std::optional<Encoding> encoding;
  /// The cuts between shards fall on multiples of this number, as an 8-bit optimizer needs.
  int64_t granule = 1;
  /// The expert-parallel degree, if the parameter turns out to be a stack of experts.
  int expert_size = 1;
  /// How the model of this parameter handles long sequences.
  SequenceSettings sequences;
  /// If set, the parameter is this rank's tensor-parallel slice of a larger tensor.
  std::optional<Split> split;
};

/// Which elements of a tensor each rank holds. The layout of a parameter also describes its master
/// weights, its gradient and its optimizer state.
struct ShardLayout {
  static ShardLayout of(const ShardingSpec& spec, Shape shape) {
    ShardLayout layout{spec.groups, std::move(shape), spec.split};
    layout.granule = spec.encoding ? spec.encoding->unit() : spec.granule;
    const int64_t numel = element_count(layout.shape);
    layout.partition = {numel, std::min(numel, layout.common_chunk()), spec.groups->shard.size()};
    return layout;
  }

  /// The length of a chunk, which is the same for all tensor-parallel slices.
  int64_t common_chunk() const {
    const Split own = slice();
    return std::min(round_up(own.chunk(groups->shard.size()), granule), element_count(own.shape));
  }
  /// The elements that this rank holds.
  Range range() const { return partition.range(groups->shard.rank()); }
  /// This rank's tensor-parallel slice, which is the whole tensor if the tensor is not split.
  Split slice() const { return split.value_or(Split{shape}); }

  ProcessGroups* groups = nullptr;
  Shape shape;  // Of the slice, if the tensor is split.
  std::optional<Split> split;
  Partition partition;
  int64_t granule = 1;
};

}  // namespace zeroshard
