#include "support/stack.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Engine, APlainModelTakesRankZerosWeightsAndBuffers, 3) {
  const auto make = [](uint64_t seed) {
    torch::manual_seed(seed);
    auto net = make_net();
    net->register_buffer("noise", torch::rand({3}));
    return net;
  };
  for (int stage = 0; stage <= 3; ++stage) {
    const auto net = make(rank());
    testing::internal::CaptureStderr();
    Engine engine(net, config_of(stage, kAdamW));
    EXPECT_EQ(has_all(testing::internal::GetCapturedStderr(), {"outside ZeroInit"}),
              stage == 3 && rank() == 0);
    EXPECT_TRUE(same(whole(net), whole(make(0))));
    EXPECT_EQ(has_data(net->up->weight), stage < 3);
    expect_same_training(engine, *net, *make(0),
                         [](nn::Module& m, Turn turn) { return m.as<Net>()->loss(turn); }, {});
  }
}

RANKS_TEST(Engine, PinnedParametersAndBuffersKeepTheirPrecision, 2) {
  const auto make = [] {
    return bag([](Bag& m) {
      m.add("pinned", torch::ones({3}));
      m.add("narrow", torch::ones({3}));
      m.register_buffer("positions", torch::arange(4096.0));
      m.register_module("norm", nn::BatchNorm1d(3));
    });
  };
  const Config config = config_of(
      3, R"("bf16": {"enabled": true}, "optimizer": {"type": "SGD", "params": {"lr": 1e-4}},)");
  const auto model = build(make, config);
  Engine engine(model, config, {.fp32_parameters = {(*model)["pinned"]}});
  EXPECT_TRUE(same(model->buffers()[0], torch::arange(4096.0)));
  const Tensor normed = model->children()[0]->as<nn::BatchNorm1d>()->forward(
      data({4, 3}, 0).to(torch::kBFloat16) * (*model)["narrow"]);
  engine.backward(((*model)["pinned"] * 0.5).sum() + normed.mean());
  engine.step();
  EXPECT_TRUE(close((*model)["pinned"], torch::full({3}, 1 - 0.5e-4), 1e-5));
  EXPECT_EQ((*model)["pinned"].scalar_type(), torch::kFloat);
  EXPECT_EQ((*model)["narrow"].scalar_type(), torch::kBFloat16);

  const auto cast = build(make);
  const Engine casting(
      cast, config_of(3, R"("bf16": {"enabled": true}, "zeroshard": {"buffer_dtype": "bf16"},)"));
  EXPECT_EQ(cast->buffers()[0].scalar_type(), torch::kBFloat16);
}

RANKS_TEST(Engine, AFailedConstructorLeavesTheModelToTheNextEngine, 1, 3) {
  for (int stage = 0; stage <= 3; ++stage) {
    const Config config = config_of(stage, kAdamW, R"("stage3_param_persistence_threshold": 60,)");
    const auto net = build(make_net, config);
    const StateDict before = whole(net);
    EXPECT_ERROR(Engine(net, config, {.optimizer = [](const ParameterGroup&) { return nullptr; }}),
                 "returned null");
    EXPECT_TRUE(same(whole(net), before));
    Engine engine(net, config);
    expect_same_training(engine, *net, *make_net(),
                         [](nn::Module& m, Turn turn) { return m.as<Net>()->loss(turn); }, {});
  }
}

RANKS_TEST(RunTime, FrozenWeightsStayAndHaveNoState, 3) {
  const auto make = [] {
    auto model = make_stack();
    for (const Tensor& frozen :
         {model->layers[0]->weight, model->layers[0]->bias, model->layers[2]->weight,
          model->layers[2]->bias, model->layers[3]->bias}) {
      frozen.set_requires_grad(false);
    }
    return model;
  };
  for (int stage = 0; stage <= 3; ++stage) {
    expect_twin(
        make, [](Stack& m, Turn turn) { return m.loss(turn, {0, 1, 2, 3}); },
        config_of(stage, kAdamW));
  }
  EXPECT_EQ(Engine(build(make), config_of(0)).stats().optimizer_bytes, 8 * (25 + 5 + 25));
}

RANKS_TEST(RunTime, ATeacherAndAStudentHaveSeparateEngines, 2) {
  const auto teacher = build(make_stack, Config(), {}, 5);
  for (const Tensor& parameter : teacher->parameters()) parameter.set_requires_grad(false);
  const auto plain_teacher = make_stack();
  plain_teacher->to(device());
  assign(plain_teacher, whole(teacher));
  const Engine frozen(teacher, Config());
  EXPECT_ERROR(Engine(teacher->layers[1], Config()), "weight", "another engine");
  const auto loss = [&](Stack& student, Turn turn) {
    const Tensor x = data({3, 5}, turn.seed());
    const Tensor target =
        (info(student.layers[0]->weight) ? teacher : plain_teacher)->run(x, {0, 1, 2}).detach();
    return torch::mse_loss(student.run(x, {0, 1, 2, 3}), target);
  };
  expect_twin(make_stack, loss, config_of(3, kAdamW));
}

RANKS_TEST(RunTime, DestroyingAnEngineFreesItsMemory, 2) {
  const auto model = build([] { return std::make_shared<Stack>(4, 1024); });
  const auto cycle = [&] {
    Engine engine(model, Config());
    engine.backward(model->run(data({1, 1024}, 0), {0, 1, 2, 3}).sum());
    engine.step();
  };
  cycle();
  const MemoryMeter meter;
  for (int i = 0; i < 20; ++i) {
    cycle();
    EXPECT_LT(meter.now(), 2) << i;
  }
  EXPECT_GT(meter.peak(), 20);
}

RANKS_TEST(Failure, DifferentModelsOrConfigsAreNamed, 4) {
  EXPECT_ERROR(Engine(build([] { return nn::Linear(3, rank() == 2 ? 5 : 4); }), Config()), "rank 2",
               "weight", "[4, 3]", "[5, 3]");
  EXPECT_ERROR(Engine(build(make_net), config_of(rank() == 1 ? 2 : 3)), "rank 1",
               "zero_optimization.stage = 2");
  EXPECT_ERROR(
      Engine(build(make_net), config_of(3, "", rank() == 3 ? R"("mics_shard_size": 2,)" : "")),
      "rank 3", "mics_shard_size");
}

RANKS_TEST(Engine, ASixteenBitModelGetsMastersThoughTheConfigNamesNoPrecision, 3) {
  for (const auto dtype : {torch::kBFloat16, torch::kHalf}) {
    const auto net = build(make_net, Config(), {.dtype = dtype});
    Engine engine(net, Config::from_json(R"({"optimizer": {"params": {"lr": 1e-6}}})"));
    const Tensor before = engine.state_dict()["up.weight"];
    // Under fp16 the first steps are skipped, until the loss scale has come down.
    train(engine, *net, 10);
    EXPECT_EQ(net->up->weight.scalar_type(), dtype);
    EXPECT_GT((engine.state_dict()["up.weight"] != before).to(torch::kFloat).mean().item<double>(),
              0.9);
  }
}

TEST(Engine, WithNoStageAShardedModelStaysShardedAndALowerStageSaysSo) {
  const std::string quiet = on_ranks(3, [] {
    const Config config = Config::from_json("{}");
    const auto sharded = build(make_net, config);
    const auto plain = make_net();
    const Engine first(sharded, config);
    const Engine second(plain, config);
    EXPECT_FALSE(has_data(sharded->up->weight));
    EXPECT_TRUE(has_data(plain->up->weight));
  });
  EXPECT_FALSE(has_all(quiet, {"whole on every rank"}));
  EXPECT_TRUE(has_all(on_ranks(2, [] { const Engine engine(build(make_net), config_of(2)); }),
                      {"stage 2", "whole on every rank"}));
}

RANKS_TEST(Engine, VectorsStayWholeAndSoDoesEverythingOnOneRank, 1, 3) {
  const auto whole_ones = [](const std::string& keys) {
    const auto net = build(make_net);
    const Engine engine(net, config_of(3, "", keys));
    return std::tuple(has_data(net->gain), has_data(net->up->bias), has_data(net->up->weight));
  };
  EXPECT_EQ(whole_ones(""), std::tuple(true, true, world_size() == 1));
  EXPECT_EQ(whole_ones(kOffload), std::tuple(true, true, false));
  EXPECT_EQ(whole_ones(R"("stage3_param_persistence_threshold": 0,)"),
            std::tuple(false, false, false));
}

}  // namespace
}  // namespace zeroshard::test
