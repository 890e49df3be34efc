#include "optim/turns.h"

#include "support/common.h"

namespace zeroshard::test {
namespace {

TEST(Turns, EachRankFillsATurnBeforeItBeginsTheNext) {
  Turns turns(2, 10);
  const std::vector<std::pair<int, int>> tensors{{0, 6}, {1, 30}, {0, 6}, {1, 1},
                                                 {0, 1}, {1, 9},  {1, 1}};
  for (size_t i = 0; i < tensors.size(); ++i) turns.add(i, tensors[i].first, tensors[i].second);
  EXPECT_EQ(turns.all(), (std::vector<std::vector<size_t>>{{0, 1, 2}, {3, 4, 5}, {6}}));
}

}  // namespace
}  // namespace zeroshard::test
