#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace zeroshard {

using Shape = std::vector<int64_t>;

constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }
int64_t element_count(std::span<const int64_t> shape);

Shape row_major_strides(std::span<const int64_t> shape);

/// The elements [begin, end) of a tensor in row-major order.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range intersect(Range other) const {
    const int64_t first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }
  bool operator==(const Range&) const = default;
};

/// Describes how a flattened tensor is divided among ranks. Rank r owns the r-th run of `chunk`
/// elements. Only the last chunks can be short or empty, so an all-gather of the chunks puts every
/// element in its final place.
struct Partition {
  int64_t numel = 0;
  int64_t chunk = 0;
  int ranks = 1;

  /// Rounds the chunk up to whole rows, unless that would make the chunk more than 1/16 larger than
  /// an even division of the elements does.
  static Partition of(std::span<const int64_t> shape, int ranks);

  /// Returns the elements that `rank` owns, without padding.
  Range range(int rank) const {
    return {std::min(numel, chunk * rank), std::min(numel, chunk * (rank + 1))};
  }
  /// Returns the element count after every chunk is padded to full length.
  int64_t padded() const { return chunk * ranks; }
};

/// The elements that a strided view covers in its storage.
class Region {
 public:
  explicit Region(Range range) : offset_(range.begin), run_(range.size()) {}
  Region(int64_t offset, std::span<const int64_t> sizes, std::span<const int64_t> strides);

  /// False if the view interleaves its dimensions or covers an element twice, as `expand` does.
  bool regular() const { return regular_; }
  /// Returns true if the region is exactly the elements [0, numel).
  bool covers(int64_t numel) const { return outer_.empty() && offset_ == 0 && run_ == numel; }
  /// Visits, in rising order, each contiguous run of a regular region that lies within `window`.
  void for_each_run(Range window, const std::function<void(Range)>& visit) const;
  std::string describe() const;

 private:
  struct Dimension {
    int64_t size;
    int64_t stride;
  };
  void walk(size_t depth, int64_t start, Range window,
            const std::function<void(Range)>& visit) const;

  int64_t offset_;
  // The length of each contiguous run.
  int64_t run_ = 1;
  // The dimensions along which the run repeats, largest stride first.
  std::vector<Dimension> outer_;
  bool regular_ = true;
};

/// A rectangular block of a tensor.
struct Box {
  Shape offsets;
  Shape sizes;

  /// Returns the elements that the box covers in a contiguous tensor of this shape.
  Region region(std::span<const int64_t> shape) const;
  /// Converts `flat`, a row-major index into a tensor of this shape, to a row-major index into the
  /// box.
  int64_t index_of(std::span<const int64_t> shape, int64_t flat) const;
  bool operator==(const Box&) const = default;
};

/// Splits a range of a tensor's elements into boxes, in order. A tensor of n dimensions needs at
/// most 2n - 1 boxes.
std::vector<Box> boxes_of(std::span<const int64_t> shape, Range range);

}  // namespace zeroshard
