#pragma once

#include "base/ranges.h"

namespace zeroshard {

/// One rank's slice of a tensor that tensor parallelism splits along `dim`. That dimension holds
/// `fused` equal parts, such as queries, keys and values, and the rank takes a span of each. With
/// one rank the slice is the whole tensor.
struct Split {
  Shape shape;  // Of the unsplit tensor.
  int64_t dim = 0;
  int64_t fused = 1;
  int ranks = 1;
  int rank = 0;

  Split for_rank(int other) const { return {shape, dim, fused, ranks, other}; }
  /// Within each part. Spans differ in size by at most one, and the last rank's is the largest.
  Range span() const;
  Shape slice_shape() const;
  /// The elements in each shard of a slice that is cut among `shards` ranks, alike for all slices.
  int64_t chunk(int shards) const;

  /// The slice, and the unsplit tensor, are matrices with the same number of rows. These are the
  /// slice's columns, and the number of the tensor's.
  Range columns() const;
  int64_t width() const;

  /// The slice's elements that lie in this range of the unsplit tensor.
  Range within(Range unsplit) const;
  /// Visits each contiguous run of the unsplit tensor that this range of the slice covers.
  void for_each_run(Range range, const std::function<void(Range unsplit)>& visit) const;
  /// The box of the unsplit tensor that a box of the slice is, if it lies within one part.
  Box place(Box box) const;
  /// Like `boxes_of` for the slice, but cut further so that each box lies within one part.
  std::vector<Box> boxes(Range range) const;

  bool operator==(const Split&) const = default;
};

}  // namespace zeroshard
