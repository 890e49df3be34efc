#pragma once

#include "base/ranges.h"

namespace zeroshard {

/// Describes one rank's slice of a tensor that tensor parallelism splits along `dim`. That
/// dimension consists of `fused` equal parts, such as queries, keys and values, and the slice takes
/// the same span from each part. With one rank, the slice is the whole tensor.
struct Split {
  // The shape of the unsplit tensor.
  Shape shape;
  int64_t dim = 0;
  int64_t fused = 1;
  int ranks = 1;
  int rank = 0;

  Split for_rank(int other) const { return {shape, dim, fused, ranks, other}; }
  /// Returns the indices along `dim` that this rank takes, relative to the start of each fused
  /// part. The ranks' spans differ in size by at most one, and no span is larger than the last
  /// rank's.
  Range span() const;
  Shape slice_shape() const;
  /// Returns the chunk length to use when the slice is sharded among `shards` ranks. The length is
  /// computed from the largest slice, so that it is the same for every slice.
  int64_t chunk(int shards) const;

  /// View the unsplit tensor as a matrix in which each row is one fused part, flattened from `dim`
  /// onward. The slice is then a range of that matrix's columns, which this function returns.
  Range columns() const;
  /// Returns the number of columns in the matrix that `columns` describes.
  int64_t width() const;

  /// Returns the elements of the slice, as indices into the slice, that lie in this range of the
  /// unsplit tensor.
  Range within(Range unsplit) const;
  /// Visits each contiguous run of the unsplit tensor that this range of the slice covers.
  void for_each_run(Range range, const std::function<void(Range unsplit)>& visit) const;
  /// Converts a box of the slice to the matching box of the unsplit tensor. The box must lie within
  /// one fused part.
  Box place(Box box) const;
  /// Splits a range of the slice into boxes as `boxes_of` does, and then cuts the boxes further so
  /// that each lies within one fused part.
  std::vector<Box> boxes(Range range) const;

  bool operator==(const Split&) const = default;
};

}  // namespace zeroshard
