// Ranks that use their parameters in different orders, on meshes whose gathers run in a smaller
// group than the step does. NCCL pairs such gathers up, and gives each rank halves of both.

#include "support/twin.h"

namespace zeroshard::test {
namespace {

using Ending = std::function<void(Engine&, const Tensor& loss, Bag&)>;

void expect_divergence_stops(const Ending& ending) {
  for (const bool hybrid : {true, false}) {
    on_ranks(4, [&] {
      const Config config = config_of(
          3, kSgd,
          text(hybrid ? R"("mics_shard_size": 2,)" : "", R"("stage3_prefetch_bucket_size": 0,)"));
      const auto model = build(
          [] {
            return bag(
                [](Bag& m) { m.add("a", torch::ones({5})), m.add("b", 5 * torch::ones({5})); });
          },
          config, {.mesh = Mesh({hybrid ? 1 : 2})});
      Engine engine(model, config);
      const auto loss = [&](bool swapped) {
        const Tensor first = (*model)[swapped ? "b" : "a"].sum().square();
        return first + (*model)[swapped ? "a" : "b"].sum().square();
      };
      engine.backward(loss(false));
      engine.step();
      const StateDict before = engine.local_state_dict();
      EXPECT_ERROR(ending(engine, loss(rank() >= (hybrid ? 3 : 2)), *model), "diverged", "gather a",
                   "gather b");
      EXPECT_TRUE(same(engine.local_state_dict(), before));
      EXPECT_TRUE(list_checkpoints(scratch() / "run").empty());
    });
  }
}

TEST(Divergence, InASmallerGroupStopsEveryRankBeforeTheUpdate) {
  expect_divergence_stops([](Engine& engine, const Tensor& loss, Bag& /*model*/) {
    engine.backward(loss);
    engine.step();
  });
}

TEST(Divergence, InASmallerGroupStopsEveryRankBeforeASave) {
  expect_divergence_stops([](Engine& engine, const Tensor& /*loss*/, Bag& /*model*/) {
    engine.save_checkpoint(scratch() / "run");
  });
}

TEST(Divergence, InASmallerGroupStopsEveryRankBeforeAGuardWrites) {
  expect_divergence_stops([](Engine& /*engine*/, const Tensor& /*loss*/, Bag& model) {
    const GatheredParameters guard(Tensors{model["a"]}, 0);
    model["a"].detach().zero_();
  });
}

RANKS_TEST(Divergence, BeforeTheFirstBackwardPassIsAnErrorAndNotACrash, 2) {
  diverges_on_purpose();
  const auto net = build(make_net);
  Engine engine(net, Config());
  // Rank 1 takes what rank 0 sends for this gather as the order of the gradient buckets.
  const auto step = [&] {
    const Tensor loss = net->loss({});
    if (rank() == 0) net->up->weight.sum();
    engine.backward(loss);
    engine.step();
  };
  EXPECT_ERROR(step(), "diverged", "began \"gather", "plan the gradient buckets");
}

}  // namespace
}  // namespace zeroshard::test
