#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Init, PeakMemoryIsTheShardEvenForOneHugeParameter, 2) {
  const auto make = [](int64_t rows) {
    return build([=] {
      nn::Embedding table(nn::EmbeddingOptions(rows, 2048).padding_idx(7));
      table->weight.detach().mul_(0.02).clamp_(-0.04, 0.04);
      return table;
    });
  };
  shard(make(100));
  const MemoryMeter meter;
  const auto table = make(262144);
  EXPECT_LT(meter.peak(), 8);
  shard(table);
  EXPECT_GT(meter.peak(), 1000);
  EXPECT_LT(meter.peak(), 1024 + 32);
}

RANKS_TEST(Init, AnInitializerThatNeedsTheWholeMatrixHoldsOneAtATime, 2) {
  const auto make = [](int count) {
    return build([=] {
      return bag([=](Bag& m) {
        for (int i = 0; i < count; ++i)
          nn::init::orthogonal_(m.add(text("w", i), torch::empty({65536, 16})));
      });
    });
  };
  make(1);
  const MemoryMeter meter;
  const auto model = make(40);
  EXPECT_LT(meter.peak(), 40 * 2 + 40);
}

RANKS_TEST(Traps, AWriteOnOneRankIsAnError, 2) {
  const auto layer = build([] { return nn::Linear(5, 5); });
  if (rank() == 0) layer->weight.detach().fill_(7);
  EXPECT_ERROR(shard(layer), "weight", "fill(7)", "uniform", "rank 1", "GatheredParameters");
}

RANKS_TEST(Traps, AWriteOnOneRankAfterAllocationIsAnError, 2) {
  const auto layer = build([] { return nn::Linear(5, 5); });
  shard(layer);
  if (rank() == 0) layer->weight.detach().fill_(7);
  diverges_on_purpose();
  // NCCL matches collectives by their order alone, so a rank may see the error only at its next
  // exchange with the other ranks.
  EXPECT_ERROR((whole(layer), Mesh().any(true)), "diverged", "initialize weight");
}

RANKS_TEST(Traps, UnderPerRankSeedsEveryRankTakesRankZeros, 3) {
  const auto make = [] {
    return bag([](Bag& m) {
      const Tensor large = m.register_module("large", nn::Linear(200, 101))->weight;
      m.register_buffer("copy", large.detach().clone());
      m.add("small", torch::randn({7}) * 0.1);
      nn::init::orthogonal_(m.add("orthogonal", torch::empty({7, 5})));
    });
  };
  const StateDict expected = whole(build(make, Config(), {}, 100));
  EXPECT_TRUE(same(whole(build(make, Config(), {}, 100 + rank())), expected));
  EXPECT_TRUE(same(expected["copy"], expected["large.weight"]));
}

RANKS_TEST(Traps, AFirstFaultUnderInferenceModeLeavesTrainableShards, 2) {
  const auto net = build(make_net);
  {
    const c10::InferenceMode inference;
    net->loss({});
  }
  Engine engine(net, config_of(3, kAdamW));
  expect_same_training(engine, *net, *make_net(),
                       [](nn::Module& m, Turn turn) { return m.as<Net>()->loss(turn); }, {});
}

}  // namespace
}  // namespace zeroshard::test
