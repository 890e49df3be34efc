#include "support/stack.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(RunTime, ClippingLimitsTheMoveAndReportsBothNorms, 3) {
  for (const double norm : {5.0, 0.5}) {
    const auto model = build([] { return bag([](Bag& m) { m.add("w", torch::zeros({25})); }); });
    Engine engine(model, config_of(3, R"("optimizer": {"type": "SGD", "params": {"lr": 1}},)"));
    engine.backward((*model)["w"].sum() * norm / 5);
    const StepResult result = engine.step();
    EXPECT_NEAR(result.gradient_norm, norm, 1e-5);
    EXPECT_NEAR(result.clipped_norm, std::min(norm, 1.0), 1e-5);
    EXPECT_NEAR(whole((*model)["w"]).norm().item<double>(), std::min(norm, 1.0), 1e-5);
  }
}

RANKS_TEST(RunTime, AnInfinityOnOneRankSkipsTheStepOnAll, 3) {
  for (int stage = 0; stage <= 3; ++stage) {
    const Config config =
        config_of(stage, R"("bf16": {"enabled": true}, "zeroshard": {"max_skipped_steps": 3},)");
    const auto net = build(make_net, config);
    Engine engine(net, config, {.schedule = [](int64_t updates) { return 1 + updates; }});
    step_with(engine, *net, false);
    const StateDict weights = engine.state_dict();
    const StateDict moments = engine.optimizer_state(net->up->weight);
    for (int i = 0; i < 2; ++i) {
      const StepResult result = step_with(engine, *net, true);
      EXPECT_TRUE(result.skipped && !result.applied);
      EXPECT_DOUBLE_EQ(result.learning_rate, 2e-3);
    }
    EXPECT_ERROR(step_with(engine, *net, true), "3 steps in a row", "max_skipped_steps");
    EXPECT_TRUE(same(engine.state_dict(), weights));
    EXPECT_TRUE(same(engine.optimizer_state(net->up->weight), moments));
    EXPECT_TRUE(step_with(engine, *net, false).applied);
  }
}

RANKS_TEST(RunTime, UnusedLayersGetNoDecayAndNoStep, 3) {
  const std::string keys =
      R"("train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 3,)";
  expect_twin_at_every_stage(
      [](Stack& m, Turn turn) {
        return m.loss(turn, {0, turn.micro == 2 ? 1 : 0, turn.micro == 0 ? 2 : 0});
      },
      keys);
  const auto model = build(make_stack);
  Engine engine(model, config_of(3, kAdamW));
  engine.backward(model->loss({}, {0}));
  engine.step();
  EXPECT_EQ(engine.optimizer_state(model->layers[3]->weight)["step"].item<int>(), 0);
}

}  // namespace
}  // namespace zeroshard::test
