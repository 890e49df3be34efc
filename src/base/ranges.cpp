#include "base/ranges.h"

#include <numeric>

#include "base/fail.h"

namespace zeroshard {
Shape row_major_strides(std::span<const int64_t> shape) {
  Shape strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t{1},
                      std::multiplies<>());
  return strides;
}

int64_t element_count(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

Partition Partition::of(std::span<const int64_t> shape, int ranks) {
  const int64_t numel = element_count(shape);
  const int64_t even = ceil_div(numel, ranks);
  if (numel == 0 || shape.empty()) return {numel, even, ranks};
  const int64_t by_rows = ceil_div(shape[0], ranks) * (numel / shape[0]);
  return {numel, by_rows - even <= even / 16 ? by_rows : even, ranks};
}

Region::Region(int64_t offset, std::span<const int64_t> sizes, std::span<const int64_t> strides)
    : offset_(offset) {
  if (element_count(sizes) == 0) {
    run_ = 0;
    return;
  }
  std::vector<Dimension> dimensions;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1) dimensions.push_back({sizes[d], strides[d]});
  }
  std::ranges::sort(dimensions, {}, &Dimension::stride);
  int64_t extent = 1;
  for (const Dimension& dimension : dimensions) {
    regular_ = regular_ && dimension.stride >= extent;
    if (outer_.empty() && dimension.stride == run_) {
      run_ *= dimension.size;
    } else {
      outer_.insert(outer_.begin(), dimension);
    }
    extent += (dimension.size - 1) * dimension.stride;
  }
}

void Region::for_each_run(Range window, const std::function<void(Range)>& visit) const {
  walk(0, offset_, window, visit);
}

void Region::walk(size_t depth, int64_t start, Range window,
                  const std::function<void(Range)>& visit) const {
  if (depth == outer_.size()) {
    const Range run = window.intersect({start, start + run_});
    if (!run.empty()) visit(run);
    return;
  }
  const auto [size, stride] = outer_[depth];
  for (int64_t i = std::max<int64_t>(0, (window.begin - start) / stride);
       i < size && start + i * stride < window.end; ++i) {
    walk(depth + 1, start + i * stride, window, visit);
  }
}

std::string Region::describe() const {
  std::string out = text(run_, " elements from ", offset_);
  for (const auto [size, stride] : outer_) out += text(", ", size, " times every ", stride);
  return out;
}

Region Box::region(std::span<const int64_t> shape) const {
  const Shape strides = row_major_strides(shape);
  return {std::inner_product(offsets.begin(), offsets.end(), strides.begin(), int64_t{0}), sizes,
          strides};
}

int64_t Box::index_of(std::span<const int64_t> shape, int64_t flat) const {
  int64_t index = 0;
  int64_t stride = 1;
  for (size_t d = shape.size(); d-- > 0; flat /= shape[d]) {
    index += (flat % shape[d] - offsets[d]) * stride;
    stride *= sizes[d];
  }
  return index;
}

std::vector<Box> boxes_of(std::span<const int64_t> shape, Range range) {
  if (range.empty()) return {};
  if (shape.empty()) return {Box{}};
  const Shape strides = row_major_strides(shape);
  std::vector<Box> boxes;
  for (int64_t position = range.begin; position < range.end;) {
    // Find the outermost dimension whose slab (all the elements that share one index in that
    // dimension) starts at `position` and fits in the rest of the range.
    size_t along = 0;
    while (position % strides[along] != 0 || position + strides[along] > range.end) ++along;
    Box box{Shape(shape.size()), Shape(shape.size())};
    for (size_t d = 0; d < shape.size(); ++d) {
      box.offsets[d] = position / strides[d] % shape[d];
      box.sizes[d] = d < along ? 1 : shape[d];
    }
    box.sizes[along] =
        std::min(shape[along] - box.offsets[along], (range.end - position) / strides[along]);
    position += box.sizes[along] * strides[along];
    boxes.push_back(std::move(box));
  }
  return boxes;
}

}  // namespace zeroshard
