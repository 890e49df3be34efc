#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(TensorParallel, LargeSlicesAreExactAndNeverWhole, 4) {
  const auto make = [] {
    return bag([](Bag& m) {
      m.register_module("fused", ColumnParallelLinear(nn::Linear(301, 3 * 467),
                                                      ParallelLinearOptions{.fused = 3}));
      m.register_module("rows", RowParallelLinear(nn::Linear(2501, 303)));
    });
  };
  const InitOptions split{.mesh = Mesh({2})};
  EXPECT_TRUE(same(Engine(build(make, Config(), split), Config()).state_dict(),
                   whole(build(make, Config(), {.mesh = Mesh::solo()}))));
  const MemoryMeter memory;
  const auto large =
      build([] { return RowParallelLinear(nn::Linear(8192, 16384)); }, Config(), split);
  shard(large);
  EXPECT_NEAR(memory.peak(), 512.0 / 4, 32);
}

}  // namespace
}  // namespace zeroshard::test
