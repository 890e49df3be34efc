#include <zeroshard/experts.h>

#include "support/mixture.h"

namespace zeroshard::test {
namespace {

std::shared_ptr<Mixture> make_mixture() { return std::make_shared<Mixture>(); }

RANKS_TEST(Experts, TrainAsTheirDefinitionAtEveryStageAndDegree, 2, 4) {
  for (const auto& pick : combinations({4, 3, 2, 2, 2})) {
    SCOPED_TRACE(listing(pick));
    const Config config = config_of(pick[0],
                                    kSgd + experts_over(pick[2] == 0 ? 2 : world_size()) +
                                        (pick[3] == 0 ? "" : kTwoMicroBatches),
                                    kOffloads[pick[1]]);
    expect_twin(make_mixture, [&](Mixture& net, Turn turn) { return net.loss(turn, pick[4] == 1); },
                config, {.steps = 3, .sgd = true});
  }
}

RANKS_TEST(Experts, TrainWhenTheirShardsAreUnevenOrHaveReplicas, 4) {
  const auto loss = [](Mixture& net, Turn turn) { return net.loss(turn); };
  expect_twin([] { return std::make_shared<Mixture>(6); }, loss,
              config_of(3, kAdamW + experts_over(2)));
  expect_twin(make_mixture, loss, config_of(3, kAdamW + experts_over(2), shards_over(2)));
  expect_twin(make_mixture, loss, config_of(3, kAdamW));
}

RANKS_TEST(Experts, ARankMaySkipThemOrUseAStackElsewhere, 2, 4) {
  const auto loss = [](Mixture& net, Turn turn) {
    if (turn.step == 1 && turn.rank == 1) return net.routers[0]->weight.square().sum();
    const Tensor own = net.loss(turn);
    return turn.step == 2 && turn.rank == 0 ? own + net.experts[0]->down_proj.square().sum() : own;
  };
  for (const int stage : {1, 3})
    expect_twin(make_mixture, loss, config_of(stage, kSgd + experts_over(2)),
                {.steps = 5, .sgd = true});
}

RANKS_TEST(Experts, NoWeightOfTheirsTravelsIfEachRankHoldsItsOwn, 2) {
  const Config config = config_of(3, experts_over(2));
  const auto net = build([] { return std::make_shared<Mixture>(8, 16, 512); }, config);
  Engine engine(net, config);
  const int64_t before = engine.stats().bytes_sent;
  engine.backward(net->loss({.step = 1, .rank = rank()}));
  const StepResult result = engine.step();
  EXPECT_LT(engine.stats().bytes_sent - before, net->experts[0]->down_proj.numel() / 2);
  EXPECT_GE(result.expert_imbalance.value_or(0), 8.0 / 7);
  EXPECT_LE(result.expert_imbalance.value_or(0), 4);
}

RANKS_TEST(Experts, ASeedAndACheckpointDoNotDependOnTheDegree, 4) {
  const StateDict seeded = expect_reference_values(make_mixture);
  std::optional<StateDict> expected;
  for (const int degree : {2, 1, 4}) {
    const Config config = config_of(3, kAdamW + experts_over(degree));
    const auto net = build(make_mixture, config);
    EXPECT_TRUE(same(whole(net), seeded));
    Engine engine(net, config);
    const auto step = [&](int number) {
      engine.backward(net->loss({.step = number, .rank = rank()}));
      engine.step();
    };
    if (expected) {
      engine.load_checkpoint(scratch());
    } else {
      step(0);
      engine.save_checkpoint(scratch());
    }
    step(1);
    EXPECT_TRUE(close(engine.state_dict(), expected.value_or(engine.state_dict())));
    if (!expected) expected = engine.state_dict();
  }
}

RANKS_TEST(Experts, AWrongDegreeOrModelIsRefusedBeforeAnyAllocation, 2) {
  EXPECT_ERROR(ZeroInit(config_of(3, experts_over(3))), "autoep_size", "2 ranks");
  const Config config = config_of(3, experts_over(2));
  const auto odd = build([] { return std::make_shared<Mixture>(3, 1 << 16, 1 << 16); }, config);
  EXPECT_ERROR(Engine(odd, config), "autoep_size", "3 experts", "experts0.gate_up_proj");
  EXPECT_ERROR(Engine(build(make_net, config), config), "expert_parallel", "Net");
}

TEST(Experts, SkippingBackwardOnOneRankIsAnError) {
  const auto ended = run_ranks(2, [] {
    const Config config = config_of(3, experts_over(2));
    const auto net = build(make_mixture, config);
    Engine engine(net, config);
    const Tensor loss = net->loss({.step = 1});
    if (rank() == 0) engine.backward(loss);
    engine.step();
  });
  for (const Ended& each : ended)
    EXPECT_TRUE(has_all(each.output, {"experts1.down_proj", "all or none must run backward"}));
}

}  // namespace
}  // namespace zeroshard::test
