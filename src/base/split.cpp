#include "base/split.h"

namespace zeroshard {

Range Split::span() const {
  const int64_t length = shape.empty() ? 1 : shape[dim] / fused;
  return {length * rank / ranks, length * (rank + 1) / ranks};
}

Shape Split::slice_shape() const {
  Shape sizes = shape;
  if (ranks > 1) sizes[dim] = fused * span().size();
  return sizes;
}

int64_t Split::chunk(int shards) const {
  return Partition::of(for_rank(ranks - 1).slice_shape(), shards).chunk;
}

Range Split::columns() const {
  const int64_t inner = element_count(std::span(shape).subspan(dim + 1));
  return {span().begin * inner, span().end * inner};
}

int64_t Split::width() const { return element_count(std::span(shape).subspan(dim)) / fused; }

Range Split::within(Range unsplit) const {
  if (ranks == 1) return unsplit;
  const auto count_before = [own = columns(), row = width()](int64_t index) {
    return index / row * own.size() + own.intersect({0, index % row}).size();
  };
  return {count_before(unsplit.begin), count_before(unsplit.end)};
}

void Split::for_each_run(Range range, const std::function<void(Range)>& visit) const {
  if (ranks == 1) return range.empty() ? void() : visit(range);
  const Range own = columns();
  const int64_t row = width();
  for (int64_t index = range.begin; index < range.end;) {
    const int64_t count = std::min(own.size() - index % own.size(), range.end - index);
    const int64_t first = index / own.size() * row + own.begin + index % own.size();
    visit({first, first + count});
    index += count;
  }
}

Box Split::place(Box box) const {
  if (ranks == 1) return box;
  int64_t& offset = box.offsets[dim];
  offset = offset / span().size() * (shape[dim] / fused) + span().begin + offset % span().size();
  return box;
}

std::vector<Box> Split::boxes(Range range) const {
  std::vector<Box> whole = boxes_of(slice_shape(), range);
  if (ranks == 1) return whole;
  std::vector<Box> cut;
  for (const Box& box : whole) {
    for (int64_t part = 0; part < fused; ++part) {
      const Range kept = Range{part * span().size(), (part + 1) * span().size()}.intersect(
          {box.offsets[dim], box.offsets[dim] + box.sizes[dim]});
      if (kept.empty()) continue;
      cut.push_back(box);
      cut.back().offsets[dim] = kept.begin;
      cut.back().sizes[dim] = kept.size();
    }
  }
  return cut;
}

}  // namespace zeroshard
