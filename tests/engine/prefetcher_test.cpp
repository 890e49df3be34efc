#include <numeric>

#include "comm/process_groups.h"
#include "support/stack.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Engine, PrefetchIsLearnedAndPacksSmallNeighbours, 2) {
  const auto model = build([] {
    return bag([](Bag& m) {
      for (int i = 0; i < 200; ++i) m.add(text("w", i), torch::ones({9}));
    });
  });
  Engine engine(model, Config());
  std::vector<int64_t> counts;
  for (int step = 0; step < 3; ++step) {
    const int64_t before = collectives();
    Tensor x = data({9}, 0);
    for (const Tensor& w : model->parameters()) {
      x = x * w;
      if (step > 0) {
        EXPECT_GT(engine.stats().gathered_bytes, 0);
      }
    }
    engine.backward(x.sum());
    engine.step();
    counts.push_back(collectives() - before);
  }
  EXPECT_GT(counts[0], 350);
  EXPECT_LT(counts[2], 30);
}

RANKS_TEST(RunTime, ALayerMayBeSkippedOnSomeSteps, 3) {
  expect_twin_at_every_stage([](Stack& m, Turn turn) {
    return m.loss(turn, turn.step % 2 == 1 ? std::vector{0, 2, 3} : std::vector{0, 1, 2, 3});
  });
}

RANKS_TEST(RunTime, EvaluationBetweenStepsChangesNothing, 3) {
  expect_twin_at_every_stage([](Stack& m, Turn turn) {
    for (int i = 0; turn.step == 3 && i < 3; ++i) {
      const torch::NoGradGuard no_grad;
      m.loss({}, {0, 1});
    }
    return m.loss(turn, {0, 1, 2, 3});
  });
}

RANKS_TEST(RunTime, GatheredWeightsStayWithinThePrefetchWindow, 2) {
  const auto model = build([] { return std::make_shared<Stack>(16, 1024); });
  Engine engine(model, config_of(3, "", R"("stage3_prefetch_bucket_size": 2e6,)"));
  std::vector<int> order(16);
  std::iota(order.begin(), order.end(), 0);
  for (int step = 0; step < 2; ++step) {
    engine.backward(model->run(data({1, 1024}, 0), order).sum());
    engine.step();
  }
  Mesh().impl().groups(device()).pool->trim();
  const MemoryMeter meter;
  const Tensor loss = model->run(data({1, 1024}, 0), order).sum();
  // Of 64 MiB of weights, only the 8 MB prefetch window, one weight beyond the window and the
  // weight in use may be gathered at once.
  EXPECT_LE(meter.peak(), 8 + 4 + 4 + 2);
  EXPECT_LE(engine.stats().gathered_bytes, 12 << 20);
}

}  // namespace
}  // namespace zeroshard::test
