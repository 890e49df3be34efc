#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(StateDict, WholeAndLocalFormsRoundTrip, 1, 3) {
  for (const auto& row : combinations({4, 2, 2, 4})) {
    SCOPED_TRACE(listing(row));
    const Config config =
        config_of(row[0], kAdamW + (row[1] == 1 ? R"("bf16": {"enabled": true},)" : ""),
                  row[2] == 1 ? kOffload : "");
    const auto net = build(make_net, config);
    Engine engine(net, config);
    const auto take = [&] {
      return row[3] < 2 ? engine.state_dict({.rank0_only = row[3] == 1})
                        : engine.local_state_dict({.flat = row[3] == 3});
    };
    const StateDict start = engine.state_dict();
    EXPECT_TRUE(same(engine.state_dict(), start));
    train(engine, *net, 1);
    const StateDict trained = engine.state_dict();
    EXPECT_TRUE(same(engine.state_dict(), trained));
    for (const auto& item : trained)
      EXPECT_FALSE(same(item.value(), start[item.key()])) << item.key();

    const StateDict saved = take();
    EXPECT_EQ(saved.is_empty(), row[3] == 1 && rank() > 0);
    for (const auto& item : saved) {
      EXPECT_EQ(item.value().scalar_type(), torch::kFloat);
      EXPECT_EQ(item.value().device(), row[2] == 1 ? torch::kCPU : device());
    }
    const Tensor loss = net->loss({}).detach();
    train(engine, *net, 2);
    row[3] < 2 ? engine.load_state_dict(saved, {.rank0_only = row[3] == 1})
               : engine.load_local_state_dict(saved);
    EXPECT_TRUE(same(engine.state_dict(), trained));
    EXPECT_TRUE(same(net->loss({}), loss));
  }
}

RANKS_TEST(StateDict, APureFp16ModelGivesFp16OnTheChosenDevice, 2) {
  const auto net = build(make_net);
  net->to(torch::kHalf);
  Engine engine(net, config_of(3, kSgd + R"("zeroshard": {"master_weights": false},)"));
  train(engine, *net, 1);
  for (const StateDict& state :
       {engine.state_dict({.device = torch::kCPU}), engine.local_state_dict()}) {
    for (const auto& item : state) EXPECT_EQ(item.value().scalar_type(), torch::kHalf);
  }
  EXPECT_TRUE(engine.state_dict({.device = torch::kCPU})["gain"].is_cpu());
}

RANKS_TEST(StateDict, AWholeOneLoadsIntoAPlainModelThatANewEngineTrains, 3) {
  const auto net = build(make_net);
  Engine engine(net, config_of(3, R"("optimizer": {"type": "SGD", "params": {"lr": 0.1}},)"));
  train(engine, *net, 2);
  const auto plain = make_net();
  assign(plain, engine.state_dict());
  Engine second(plain, config_of(2, R"("optimizer": {"type": "SGD", "params": {"lr": 0.1}},)"));
  for (int step = 0; step < 2; ++step) {
    for (const auto& [owner, model] : {std::pair(&engine, net), std::pair(&second, plain)}) {
      owner->backward(model->loss({step, 0, rank()}));
      owner->step();
    }
  }
  EXPECT_TRUE(close(second.state_dict(), engine.state_dict(), 1e-6));
}

RANKS_TEST(StateDict, NestedScopesTiesAndBatchNormMatchStageZero, 3) {
  const auto state_at = [](int stage) {
    const auto model = build([] {
      const auto net = build(make_net);
      net->register_module("batch", nn::BatchNorm1d(5));
      return net;
    });
    Engine engine(model, config_of(stage, kSgd));
    for (int step = 0; step < 3; ++step) {
      const Tensor normed =
          model->named_children()["batch"]->as<nn::BatchNorm1d>()->forward(data({4, 5}, rank()));
      engine.backward(model->loss({step, 0, rank()}) + model->up(normed).sin().mean());
      engine.step();
    }
    return engine.state_dict();
  };
  const StateDict sharded = state_at(3);
  EXPECT_TRUE(close(sharded, state_at(0), 1e-6));
  EXPECT_TRUE(same(sharded["embed.weight"], sharded["out.weight"]));
  EXPECT_EQ(sharded["batch.num_batches_tracked"].item<int>(), 3);
  EXPECT_TRUE(agreed(sharded["batch.running_mean"]));
}

RANKS_TEST(StateDict, ABadOneOnOneRankFailsOnAllAndChangesNothing, 2) {
  Engine engine(build(make_net), Config());
  const StateDict before = engine.state_dict();
  StateDict state = whole(build(make_net, Config(), {}, 2));
  if (rank() == 1) state["norm.bias"] = torch::ones({6});
  EXPECT_ERROR(engine.load_state_dict(state), "rank 1", "norm.bias", "[6]", "[5]");
  state.erase("norm.bias");
  state.insert("extra", torch::ones({1}));
  EXPECT_ERROR(engine.load_state_dict(state), "Missing: [norm.bias]", "Unexpected: [extra]");
  EXPECT_ERROR(engine.load_local_state_dict(before), "shape");
  EXPECT_TRUE(same(engine.state_dict(), before));
  engine.load_state_dict(state, {.strict = false});
  EXPECT_TRUE(same(engine.state_dict()["up.weight"], state["up.weight"]));
}

RANKS_TEST(Engine, WholeGradientsAndOptimizerStateCanBeRead, 3) {
  for (int stage = 0; stage <= 3; ++stage) {
    const auto model = build([] { return bag([](Bag& m) { m.add("w", torch::zeros({5, 7})); }); });
    Engine engine(model, config_of(stage, kTwoMicroBatches + R"("gradient_clipping": 0,)",
                                   kOffloads[stage % 2]));
    const Tensor mean = (data({5, 7}, 0) + data({5, 7}, 1) + data({5, 7}, 2)) / 3;
    for (const double part : {0.5, 1.0}) {
      engine.backward(((*model)["w"] * data({5, 7}, rank())).sum());
      EXPECT_TRUE(close(engine.gradient((*model)["w"]), mean * part));
      engine.step();
    }
    const StateDict state = engine.optimizer_state((*model)["w"]);
    EXPECT_TRUE(close(state["exp_avg"], mean * 0.1));
    EXPECT_TRUE(close(state["exp_avg_sq"], mean.square() * 0.001));
    EXPECT_EQ(state["step"].item<int>(), 1);
    EXPECT_ERROR(engine.gradient(mean), "not in its model");
  }
}

}  // namespace
}  // namespace zeroshard::test
