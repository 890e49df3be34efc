#include "base/split.h"

#include "base/draws.h"
#include "base/ranges.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

TEST(Ranges, SlicesTileTheTensorAndAgreeWithTheirBoxes) {
  Draws draw;
  for (int trial = 0; trial < 1000; ++trial) {
    Split split{draw.shape(1), 0, draw(1, 3), static_cast<int>(draw(2, 4))};
    if (split.shape.empty()) continue;
    split.dim = draw(0, std::ssize(split.shape) - 1);
    split.shape[split.dim] = split.fused * draw(split.ranks, 9);
    std::vector<int> owners(element_count(split.shape));
    for (split.rank = 0; split.rank < split.ranks; ++split.rank) {
      const auto into = [](Shape& list) {
        return [&list](Range run) {
          for (int64_t i = run.begin; i < run.end; ++i) list.push_back(i);
        };
      };
      Shape places;
      split.for_each_run({0, element_count(split.slice_shape())}, into(places));
      for (const int64_t place : places) ++owners.at(place);
      const int64_t begin = draw(0, std::ssize(places) - 1);
      const Range range{begin, draw(begin + 1, std::ssize(places))};
      ASSERT_EQ(split.within({places[begin], places[range.end - 1] + 1}), range);
      Shape boxed;
      for (const Box& box : split.boxes(range))
        split.place(box).region(split.shape).for_each_run({0, std::ssize(owners)}, into(boxed));
      std::ranges::sort(boxed);
      ASSERT_EQ(boxed, Shape(places.begin() + begin, places.begin() + range.end));
    }
    ASSERT_THAT(owners, testing::Each(1));
  }
}

}  // namespace
}  // namespace zeroshard::test
