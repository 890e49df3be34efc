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

RANKS_TEST(RunTime, TensorsOfAnyLengthsAreCollectedInRankOrder, 1, 3, 4) {
  const Mesh mesh({world_size() == 4 ? 2 : 1});
  for (const auto dtype : {torch::kFloat, torch::kLong, torch::kBool, torch::kBFloat16}) {
    for (const torch::Device place : {torch::Device(torch::kCPU), device()}) {
      // Rank 0 has no rows, and the others' tensors are not contiguous.
      const auto of = [&](int other) {
        return (data({3, 2 * other}, other) * 9).relu().to(place, dtype).t();
      };
      const Tensors all = mesh.all_gather(of(mesh.data_rank()));
      ASSERT_EQ(all.size(), mesh.data_size());
      for (int other = 0; other < mesh.data_size(); ++other) {
        EXPECT_TRUE(same(all[other], of(other)));
        EXPECT_EQ(all[other].device(), place);
      }
    }
  }
  if (world_size() != 3) return;
  EXPECT_ERROR(mesh.all_gather(torch::ones({1}, rank() == 2 ? torch::kLong : torch::kFloat)),
               "Long on rank 2");
}

}  // namespace
}  // namespace zeroshard::test
