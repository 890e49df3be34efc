#include "support/stack.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(RunTime, RanksCanEvaluateDifferentNumbersOfBatches, 3) {
  const auto model = build(make_stack);
  const Engine engine(model, Config());
  const auto twin = make_stack();
  twin->to(device());
  assign(twin, whole(model));
  const torch::NoGradGuard no_grad;
  const int batches = std::array{2, 5, 9}.at(rank());
  int rounds = 0;
  for (; engine.mesh().any(rounds < batches); ++rounds) {
    EXPECT_TRUE(
        close(model->loss({rounds, 0, rank()}, {0, 1}), twin->loss({rounds, 0, rank()}, {0, 1})));
  }
  EXPECT_EQ(rounds, 9);
}

RANKS_TEST(Failure, ARankOnAnotherMeshIsNamedAtOnce, 4) {
  ::setenv("ZEROSHARD_TIMEOUT", "9999", 1);
  EXPECT_ERROR(ZeroInit({.mesh = Mesh({rank() == 3 ? 1 : 2})}), "rank 3", "tensor-parallel degree");
}

RANKS_TEST(Hybrid, ShardsWithinAGroupAndTrainsAsTheTwinDoes, 4) {
  for (const auto& row : combinations({3, 2})) {
    const Config config =
        config_of(1 + row[0], kAdamW, shards_over(2) + (row[1] == 1 ? kOffload : ""));
    expect_twin(make_net, net_loss, config);
  }
  const auto layer = build([] { return nn::Linear(5, 6); }, config_of(3, "", shards_over(2)));
  EXPECT_TRUE(same(local_shard(layer->weight), whole(layer->weight).view({2, 15})[rank() % 2]));
}

}  // namespace
}  // namespace zeroshard::test
