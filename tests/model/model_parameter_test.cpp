#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Traps, OverlappingParametersAreRefusedByName, 1) {
  const auto overlapping = build([] {
    return bag([](Bag& m) {
      const Tensor base = torch::zeros({10});
      m.add("left", base.narrow(0, 0, 6).detach());
      m.add("right", base.narrow(0, 4, 6).detach());
    });
  });
  EXPECT_ERROR(shard(overlapping), "left", "right");
  EXPECT_ERROR(shard(bag([](Bag& m) { m.add("wide", torch::zeros({1}).expand({4})); })), "wide",
               "expand");
}

}  // namespace
}  // namespace zeroshard::test
