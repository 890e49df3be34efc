#include "base/ranges.h"

#include "base/draws.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

TEST(Ranges, PartitionsTileTheTensorAndStayBalanced) {
  Draws draw;
  for (int trial = 0; trial < 5000; ++trial) {
    const Shape shape = draw.shape(0);
    const auto ranks = static_cast<int>(draw(1, 9));
    const Partition partition = Partition::of(shape, ranks);
    int64_t end = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      ASSERT_EQ(partition.range(rank).begin, end);
      ASSERT_LE(partition.range(rank).size(), partition.chunk);
      end = partition.range(rank).end;
    }
    ASSERT_EQ(end, element_count(shape));
    ASSERT_LE(partition.chunk * 16, ceil_div(end, ranks) * 17);
  }
  EXPECT_EQ(Partition::of(Shape{50257, 768}, 2).chunk, 25129 * 768);
  EXPECT_EQ(Partition::of(Shape{1, 1000}, 4).chunk, 250);
}

TEST(Ranges, BoxesCoverARangeInOrder) {
  Draws draw;
  for (int trial = 0; trial < 5000; ++trial) {
    const Shape shape = draw.shape(1);
    const int64_t begin = draw(0, element_count(shape));
    const Range range{begin, draw(begin, element_count(shape))};
    const auto boxes = boxes_of(shape, range);
    ASSERT_LE(boxes.size(), std::max<size_t>(2, 2 * shape.size()) - 1);
    int64_t next = range.begin;
    for (const Box& box : boxes) {
      box.region(shape).for_each_run({0, INT32_MAX}, [&](Range run) {
        ASSERT_EQ(run.begin, next);
        ASSERT_EQ(box.index_of(shape, run.end - 1), element_count(box.sizes) - 1);
        next = run.end;
      });
    }
    ASSERT_EQ(next, range.end);
  }
}

RANKS_TEST(Ranges, RegionsMatchWhatAViewWrites, 1) {
  Draws draw;
  for (int trial = 0; trial < 1000; ++trial) {
    const Tensor base = torch::zeros(draw.shape(1));
    Tensor view = base;
    for (int64_t d = 0; d < base.dim(); ++d)
      view = view.slice(d, draw(0, 2), draw(3, 7), draw(1, 3));
    if (base.dim() > 1) view = view.transpose(0, draw(0, base.dim() - 1));
    view.fill_(1);
    const Region region(view.storage_offset(), view.sizes(), view.strides());
    ASSERT_TRUE(region.regular());
    const Tensor marked = torch::zeros({base.numel()});
    const int64_t cut = draw(0, base.numel());
    for (const Range window : {Range{0, cut}, Range{cut, base.numel()}}) {
      region.for_each_run(window, [&](Range run) { marked.slice(0, run.begin, run.end) += 1; });
    }
    ASSERT_TRUE(same(marked, base.flatten()));
  }
  EXPECT_FALSE(Region(0, Shape{3, 4}, Shape{0, 1}).regular());
}

}  // namespace
}  // namespace zeroshard::test
