#include "base/process.h"
#include "comm/conformance.h"
#include "comm/process_groups.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Comm, CollectivesConform, 1, 2, 3, 7) {
  expect_conformance(world());
  if (world_size() > 1 && !variable("ZEROSHARD_BACKEND") && device().is_cpu()) {
    EXPECT_EQ(world().backend_name(), "shared memory");
  }
}

/// What the ranks do with their loss after they have diverged.
using Ending = std::function<void(Engine&, const Tensor& loss, Bag&)>;

/// Makes ranks call different collectives of one size in a smaller group than the step uses, and
/// expects `ending` to fail on every rank without changing a weight. NCCL matches such calls.
void expect_divergence_stops(const Ending& ending) {
  for (const bool hybrid : {true, false}) {
    on_ranks(4, [&] {
      diverges_on_purpose();
      const Config config = config_of(3, kSgd, hybrid ? shards_over(2) : "");
      const Mesh mesh({hybrid ? 1 : 2});
      const auto model = build([] { return bag([](Bag& m) { m.add("a", torch::ones({5})); }); },
                               config, {.mesh = mesh});
      Engine engine(model, config);
      const StateDict before = engine.local_state_dict();
      const auto diverge = [&] {
        const Tensor term = torch::ones({4}, device());
        mesh.impl()
            .groups(device(), 2)
            .shard.all_reduce(term, rank() >= (hybrid ? 3 : 2) ? "sum b" : "sum a")
            .wait();
        ending(engine, (*model)["a"].sum(), *model);
      };
      EXPECT_ERROR(diverge(), "diverged", "sum a", "sum b");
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
