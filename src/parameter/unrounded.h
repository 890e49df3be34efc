#pragma once

#include "parameter/recipe.h"
#include "parameter/shard_store.h"

namespace zeroshard {

/// The values that a 16-bit parameter was given in fp32, over this rank's range. They wait in host
/// memory, or with the shard on disk, until an engine has made its master weights from them.
class UnroundedValues {
 public:
  bool exist() const { return values_.defined(); }
  /// The elements `part` of `shard`, in fp32. An element is the first of these that rounds to the
  /// shard's value: the value that was given, the element of `earlier` if that is defined, or the
  /// shard's own value.
  at::Tensor read(const LocalVector& shard, Range part, const at::Tensor& earlier = {}) const;

  /// Runs the recipe in fp32, keeps the result, and returns it. In memory, the result is on
  /// `device`.
  LocalVector run(const Recipe& recipe, const ShardStore& store, at::Device device);
  /// Adds values. One that does not round to the shard's value is ignored.
  void offer(const LocalVector& shard, const at::Tensor& values);
  void drop() { values_ = {}; }

 private:
  LocalVector values_;
};

}  // namespace zeroshard
