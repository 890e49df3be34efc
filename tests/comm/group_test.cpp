#include "base/process.h"
#include "comm/conformance.h"
#include "support/common.h"
#include "support/late_backend.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Comm, CollectivesConform, 1, 2, 3, 7) {
  expect_conformance(world());
  if (world_size() > 1 && !variable("ZEROSHARD_BACKEND") && device().is_cpu()) {
    EXPECT_EQ(world().backend_name(), "shared memory");
  }
}

RANKS_TEST(Comm, MixedHalvesAreCaughtBeforeTheUpdateWhereCallsPairByOrder, 2) {
  const auto model = build(
      [] {
        return bag([](Bag& m) { m.add("a", torch::ones({4})), m.add("b", torch::zeros({4})); });
      },
      Config(), {.mesh = late_mesh()});
  Engine engine(model,
                config_of(3, "", kNothingPersistent + R"("stage3_prefetch_bucket_size": 0,)"));
  const StateDict before = engine.local_state_dict();
  const auto step = [&] {
    const Tensor first = (*model)[rank() == 0 ? "a" : "b"].sum();
    engine.backward(first + (*model)[rank() == 0 ? "b" : "a"].sum());
    engine.step();
  };
  EXPECT_ERROR(step(), "diverged", "gather a", "gather b");
  EXPECT_TRUE(same(engine.local_state_dict(), before));
}

RANKS_TEST(Traps, SameSizedWeightsInOppositeOrderAreAnError, 2, 3) {
  diverges_on_purpose();
  const auto model = build([] { return nn::Sequential(nn::Linear(5, 5), nn::Linear(5, 5)); });
  Engine engine(model, Config());
  const StateDict before = engine.local_state_dict();
  const auto step = [&] {
    Tensor x = data({2, 5}, 0);
    for (const int i : {0, 1})
      x = model.ptr()->at<nn::LinearImpl>(rank() == 1 ? 1 - i : i).forward(x);
    engine.backward(x.sum());
    engine.step();
  };
  EXPECT_ERROR(step(), "diverged", "gather 0.", "gather 1.", "rank 1");
  EXPECT_TRUE(same(engine.local_state_dict(), before));
}

/// What the ranks do with their loss after they have diverged.
using Ending = std::function<void(Engine&, const Tensor& loss, Bag&)>;

/// Makes ranks use two parameters in different orders, and expects `ending` to fail on every rank
/// without changing a weight. The gathers run in a smaller group than the step does. NCCL matches
/// such gathers by order, and gives each rank half of each parameter.
void expect_divergence_stops(const Ending& ending) {
  for (const bool hybrid : {true, false}) {
    on_ranks(4, [&] {
      const Config config =
          config_of(3, kSgd,
                    text(hybrid ? R"("mics_shard_size": 2,)" : "", kNothingPersistent,
                         R"("stage3_prefetch_bucket_size": 0,)"));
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

}  // namespace
}  // namespace zeroshard::test
