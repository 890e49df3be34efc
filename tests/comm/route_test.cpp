#include "comm/route.h"

#include "base/draws.h"

namespace zeroshard::test {
namespace {

using Trace = std::vector<TaskId>;

TEST(Route, ATowerThatOneRankSkipsComesOnceAndInItsPlace) {
  for (const bool tower_first : {false, true}) {
    std::array traces{Trace{1, 8, 9, 2, 3}, Trace{1, 2, 3}};
    if (!tower_first) std::swap(traces[0], traces[1]);
    Route route;
    for (const Trace& trace : traces) route.merge(trace, /*in_backward=*/false);
    EXPECT_EQ(route.tasks(), (Trace{1, 8, 9, 2, 3}));
  }
}

TEST(Route, ExpertsOfDifferentPassesFallIntoOneOrder) {
  Route route;
  for (const Trace& trace : {Trace{9, 7, 3, 0}, Trace{9, 5, 0}, Trace{9, 5, 3, 0}})
    route.merge(trace, /*in_backward=*/true);
  EXPECT_EQ(route.tasks(), (Trace{9, 7, 5, 3, 0}));
}

TEST(Route, CoversEveryTraceThatItHasMerged) {
  Draws draw;
  for (int trial = 0; trial < 200; ++trial) {
    Route route;
    std::vector<Trace> traces(draw(1, 4));
    size_t total = 0;
    for (Trace& trace : traces) {
      trace.resize(draw(0, 9));
      for (TaskId& task : trace) task = draw(0, 5);
      route.merge(trace, trial % 2 == 0);
      total += trace.size();
    }
    for (const Trace& trace : traces) EXPECT_TRUE(route.covers(trace));
    EXPECT_LE(route.tasks().size(), total);
    EXPECT_FALSE(route.covers(Trace{6}));
  }
}

}  // namespace
}  // namespace zeroshard::test
