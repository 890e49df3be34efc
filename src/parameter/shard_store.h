#pragma once

#include "device/local_vector.h"
#include "parameter/sharding_spec.h"

namespace zeroshard {

/// Where a rank keeps its shard of one parameter, and in which format: on the device, on the host
/// or on disk, and perhaps encoded. Only the ShardedParameter that owns a store changes it. A copy
/// shares the shard's memory.
class ShardStore {
 public:
  ShardStore() = default;
  /// There is no shard until `keep`.
  ShardStore(ShardingSpec spec, Shape shape, at::ScalarType dtype);

  const ShardingSpec& spec() const { return spec_; }
  const ShardLayout& layout() const { return layout_; }
  /// Takes another spec. Returns false, and changes nothing, if that spec needs another shard,
  /// because its groups, cuts, format or offload differ.
  bool try_spec(const ShardingSpec& spec);

  /// One chunk, padded with zeros, and encoded if the spec says so.
  const LocalVector& padded() const { return padded_; }
  /// The size of `padded`, whether or not it exists yet.
  int64_t bytes() const;
  /// Returns a new chunk whose padding is zeros.
  LocalVector allocate() const;
  /// This rank's elements within such a chunk. Encoded elements are shown in fp32.
  LocalVector values_in(const LocalVector& padded) const;
  void keep(LocalVector padded) { padded_ = std::move(padded); }

  // A checkpoint of adapters knows frozen weights by their `additive_checksum` before any encoding.

  /// The checksum that this rank's elements would have if they were those of `vector`.
  uint64_t checksum_of(const LocalVector& vector) const;
  /// Null until it is needed, unless the shard is encoded.
  const uint64_t* checksum() const { return checksum_.get(); }
  void set_checksum(uint64_t checksum) { checksum_ = std::make_shared<uint64_t>(checksum); }
  /// Call this when the values change. Writing an encoded shard updates its checksum anyway.
  void forget_checksum();

 private:
  ShardingSpec spec_;
  ShardLayout layout_;
  at::ScalarType dtype_ = at::kFloat;
  LocalVector padded_;
  std::shared_ptr<uint64_t> checksum_;
};

}  // namespace zeroshard
