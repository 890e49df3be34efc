#include "comm/collective_log.h"

#include "support/common.h"

namespace zeroshard::test {
namespace {

TEST(Failure, AWaitLeftToAStreamCountsUntilItIsOver) {
  CollectiveLog log("all", {0, 1});
  int finished = 0;
  for (const int i : {0, 1}) log.queue_wait(text("gather ", i), [&, i] { return finished > i; });
  for (; finished < 2; ++finished) {
    EXPECT_TRUE(log.activity().waiting);
    EXPECT_EQ(log.activity().label, text("gather ", finished));
  }
  EXPECT_FALSE(log.activity().waiting);
}

}  // namespace
}  // namespace zeroshard::test
