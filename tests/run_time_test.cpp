#include "comm/process_groups.h"
#include "parameter/managed_storage.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

// What users of other ZeRO and FSDP implementations have run into while training.

struct Stack : nn::Module {
  explicit Stack(int count = 4, int64_t width = 5) {
    for (int i = 0; i < count; ++i)
      layers.push_back(register_module(text("layer", i), nn::Linear(width, width)));
  }
  Tensor run(Tensor x, const std::vector<int>& order) {
    for (const int i : order) x = layers[i](x).tanh();
    return x;
  }
  Tensor loss(Turn turn, const std::vector<int>& order) {
    return run(data({3, 5}, turn.seed()), order).square().mean();
  }

  std::vector<nn::Linear> layers;
};
std::shared_ptr<Stack> make_stack() { return std::make_shared<Stack>(); }

const std::string kSmallBuckets = R"("reduce_bucket_size": 1, "stage3_prefetch_bucket_size": 40,)";

template <typename StackLoss>
void expect_twin_at_every_stage(const StackLoss& loss, const std::string& keys = "") {
  for (int stage = 0; stage <= 3; ++stage) {
    SCOPED_TRACE(text("stage ", stage));
    expect_twin(make_stack, loss, config_of(stage, kAdamW + keys, kSmallBuckets), {.steps = 6});
  }
}

RANKS_TEST(RunTime, AHeadCalledUnevenlyWorksInsideAGuard, 3) {
  expect_twin_at_every_stage([](Stack& m, Turn turn) {
    Tensor x = m.run(data({3, 5}, turn.seed()), {0, 1});
    const GatheredParameters guard(m.layers[2]);
    return m.run(x, std::vector(turn.rank + 1, 2)).square().mean();
  });
}

RANKS_TEST(RunTime, AHeadCalledUnevenlyIsOtherwiseAnErrorOnAllRanks, 3) {
  diverges_on_purpose();
  const auto model = build(make_stack);
  Engine engine(model, Config());
  const StateDict before = engine.local_state_dict();
  const auto step = [&] {
    engine.backward(model->loss({}, std::vector(rank() + 1, 2)));
    engine.step();
  };
  EXPECT_ERROR(step(), "diverged", "layer2", "GatheredParameters");
  EXPECT_TRUE(same(engine.local_state_dict(), before));
}

// Layers 1 to 4 are experts, and nobody routes to the last. Rank 2 routes to none.
Tensor route(Stack& m, const Tensor& x, int rank) {
  const GatheredParameters guard({m.layers[1]->weight, m.layers[1]->bias, m.layers[2]->weight,
                                  m.layers[2]->bias, m.layers[3]->weight, m.layers[3]->bias,
                                  m.layers[4]->weight, m.layers[4]->bias});
  return rank < 2 ? m.run(x, {1 + rank}) + m.run(x, {2 + rank}) : x;
}

RANKS_TEST(RunTime, ExpertsChosenByRankTrainInsideAGuard, 2, 3) {
  const auto make = [] { return std::make_shared<Stack>(6); };
  for (const int stage : {2, 3}) {
    for (const bool recomputes : {false, true}) {
      SCOPED_TRACE(text("stage ", stage, " recomputes ", recomputes));
      const auto loss = [&](Stack& m, Turn turn) {
        const auto block = [&m, turn](const Tensor& x) {
          return route(m, m.run(x, {0}), turn.rank);
        };
        Tensor x = m.run(data({3, 5}, turn.seed()), {5, 1});
        for (int i = 0; i < 2; ++i) x = recomputes ? recompute(block, x) : block(x);
        return m.run(x, {5}).square().mean();
      };
      expect_twin(make, loss, config_of(stage, kAdamW, kSmallBuckets));
    }
  }
}

RANKS_TEST(RunTime, AGuardMayStayOpenThroughBackward, 2) {
  const auto model = build(make_stack);
  Engine engine(model, config_of(3, "", kSmallBuckets));
  {
    const GatheredParameters guard({model->layers[1]->weight, model->layers[1]->bias});
    engine.backward(model->loss({}, rank() == 0 ? std::vector{0, 1, 2} : std::vector{0, 2}));
  }
  EXPECT_GT(engine.gradient(model->layers[1]->weight).norm().item<double>(), 0);
  EXPECT_TRUE(engine.step().applied);
}

RANKS_TEST(RunTime, WholeWeightsLetRanksDivergeWithNoGuard, 3) {
  for (int stage = 0; stage < 3; ++stage) {
    expect_twin(
        make_stack,
        [](Stack& m, Turn turn) { return m.loss(turn, {turn.rank, (turn.rank + turn.step) % 3}); },
        config_of(stage, kAdamW, kSmallBuckets));
  }
}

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
  // The window of 8 MB, one weight beyond it and the one in use, of 64 MiB in all.
  EXPECT_LE(meter.peak(), 8 + 4 + 4 + 2);
  EXPECT_LE(engine.stats().gathered_bytes, 12 << 20);
}

RANKS_TEST(RunTime, GradientsThatShareMemoryStayApart, 1, 2) {
  // Too large to be packed with others.
  constexpr int64_t kSize = 700'001;
  const auto make = [] {
    return bag([](Bag& m) {
      for (const char* name : {"scale", "a", "b"}) m.add(name, torch::randn({kSize}));
    });
  };
  const auto loss = [](Bag& m, Turn turn) {
    const Tensor x = data({1, kSize}, turn.seed());
    return ((m["scale"] * x + m["a"].unsqueeze(0) + m["b"].unsqueeze(0)) * x).sum() / 100;
  };
  for (const auto& row : combinations({4, 2})) {
    const std::string batch =
        text(R"("gradient_clipping": 0, "train_micro_batch_size_per_gpu": 1,)",
             R"("gradient_accumulation_steps": )", 1 + row[1], ",");
    expect_twin(make, loss, config_of(row[0], kSgd + batch), {.sgd = true, .clipping = 0});
  }
}

RANKS_TEST(RunTime, ASteadyStepAllocatesNoBuffers, 1, 3) {
  const auto model = build([] { return std::make_shared<Stack>(6, 701); });
  // Without overlap, so that which buffers are free does not depend on timing.
  Engine engine(model, config_of(3, "", R"("overlap_comm": false,)"));
  const auto allocations_after = [&](int steps) {
    for (int step = 0; step < steps; ++step) {
      engine.backward(model->run(data({1, 701}, 0), {0, 1, 2, 3, 4, 5}).sum());
      engine.step();
    }
    return Mesh().impl().groups(device()).pool->allocations();
  };
  const int64_t settled = allocations_after(3);
  EXPECT_EQ(allocations_after(5), settled);
  // One rank's shard is the whole, so its gathers take no buffer and copy nothing.
  EXPECT_EQ(settled > 0, world_size() > 1 && device().is_cpu());
  const GatheredParameters guard(model);
  const Tensor weight = model->layers[0]->weight;
  EXPECT_EQ(weight.data_ptr() == Page::of(weight)->shard.data_ptr(), world_size() == 1);
}

RANKS_TEST(RunTime, AHeadsGradientTakesThePlaceOfItsGatheredWeight, 3) {
  const auto make = [] { return bag([](Bag& m) { m.add("head", torch::randn({40009, 127})); }); };
  const Tensor targets = torch::arange(16, device()) * 2503;
  const auto model = build(make);
  const Tensor head = (*model)["head"];
  const Tensor twin = whole(head).to(device()).requires_grad_();
  Engine engine(model, config_of(3, kAdamW));
  engine.backward(linear_cross_entropy(data({16, 127}, 1), head, targets));
  linear_cross_entropy(data({16, 127}, 1), twin, targets).backward();
  EXPECT_EQ(Mesh().impl().groups(device()).pool->allocations(), device().is_cpu() ? 1 : 0);
  // Two uses in a row: the second must not find the first one's gradient in place of the weight.
  const auto loss = [&](const Tensor& weight) {
    const Tensor hidden = torch::embedding(weight, targets.flip(0)) / 9;
    return linear_cross_entropy(hidden, weight, targets) +
           linear_cross_entropy(hidden.sin(), weight, targets);
  };
  for (int pass = 0; pass < 3; ++pass) {
    engine.backward(loss(head));
    loss(twin).backward();
    EXPECT_TRUE(close(engine.gradient(head), twin.grad()));
  }
}

TEST(RunTime, EverySplitOfTheSameSamplesGivesTheSameWeights) {
  for (const int size : {1, 2, 3, 4}) {
    on_ranks(size, [] {
      const Tensor samples = data({24, 5}, 3);
      for (const auto& row : combinations({4, 3, 2})) {
        const int accumulation = std::array{1, 2, 24 / world_size()}.at(row[1]);
        const int calls = 24 / world_size() / accumulation % 2 == 0 ? row[2] + 1 : 1;
        const auto model = build(make_stack);
        const auto twin = make_stack();
        twin->to(device());
        assign(twin, whole(model));
        Engine engine(
            model,
            config_of(
                row[0],
                text(
                    R"("gradient_clipping": 0, "optimizer": {"type": "SGD", "params": {"lr": 1}},)",
                    R"("train_batch_size": 24, "gradient_accumulation_steps": )", accumulation,
                    ",")));
        for (const Tensor& micro_batch : samples.chunk(world_size())[rank()].chunk(accumulation)) {
          for (const Tensor& part : micro_batch.chunk(calls))
            engine.backward(model->run(part, {0, 1, 2, 3}).square().mean() / calls);
          engine.step();
        }
        twin->run(samples, {0, 1, 2, 3}).square().mean().backward();
        torch::optim::SGD(twin->parameters(), 1).step();
        EXPECT_TRUE(close(engine.state_dict(), whole(twin)))
            << "stage " << row[0] << ", " << accumulation << " x " << calls;
      }
    });
  }
}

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

StepResult step_with(Engine& engine, Net& net, bool overflow) {
  engine.backward(net.loss({}) +
                  net.up->bias[12].to(torch::kFloat) * (overflow && rank() == 1 ? INFINITY : 0));
  return engine.step();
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

RANKS_TEST(RunTime, TheLossScaleMovesAsDeepSpeeds, 2) {
  const Config config = config_of(
      3, R"("fp16": {"enabled": true, "initial_scale_power": 2, "loss_scale_window": 2},)");
  const auto net = build(make_net, config);
  Engine engine(net, config);
  std::vector<double> scales;
  for (const char outcome : std::string("xx.....xxxx"))
    scales.push_back(step_with(engine, *net, outcome == 'x').loss_scale);
  EXPECT_THAT(scales, testing::ElementsAre(4, 4, 2, 2, 2, 4, 4, 8, 8, 4, 2));
  EXPECT_ERROR(step_with(engine, *net, true), "lowest loss scale");
}

RANKS_TEST(RunTime, AWriteInAReadOnlyGuardIsTheSameErrorOnEveryRank, 3) {
  const auto net = build(make_net);
  Engine engine(net, Config());
  const StateDict before = engine.state_dict();
  for (const bool all_write : {true, false}) {
    const auto write = [&] {
      const GatheredParameters guard(net);
      if (all_write || rank() == 1) net->up->weight.detach().fill_(1);
    };
    EXPECT_ERROR(write(), "up.weight was written inside a read-only");
  }
  EXPECT_TRUE(same(engine.state_dict(), before));
  EXPECT_ERROR(GatheredParameters(net, 3), "from 0 to 2");
}

RANKS_TEST(RunTime, AWriteInAWritableGuardReachesTheMasters, 3) {
  for (const auto& row : combinations({4, 2})) {
    const Config config =
        config_of(row[0], R"("bf16": {"enabled": true},)", row[1] == 1 ? kOffload : "");
    const auto net = build(make_net, config);
    Engine engine(net, config, {.schedule = [](int64_t updates) { return updates == 0 ? 1 : 0; }});
    train(engine, *net, 1);
    StateDict expected = engine.state_dict();
    expected["up.weight"].narrow(1, 0, 2).fill_(3);
    {
      const GatheredParameters outer(net);
      const GatheredParameters guard(net->up, 2);
      net->up->weight.detach().narrow(1, 0, 2).fill_(1 + rank());
    }
    train(engine, *net, 1);
    EXPECT_TRUE(same(engine.state_dict(), expected));
    EXPECT_TRUE(same(net->up->weight, expected["up.weight"].to(torch::kBFloat16)));
  }
}

RANKS_TEST(RunTime, EmptyAndTinyParametersTrainSaveAndLoad, 4) {
  const auto make = [] {
    return bag([](Bag& m) {
      for (const auto& shape : std::vector<std::vector<int64_t>>{{0, 8}, {}, {1}, {3}})
        m.add(text("w", m.parameters().size()), torch::randn(shape));
    });
  };
  const auto loss = [](Bag& m, Turn turn) {
    Tensor sum = data({}, 0);
    for (const Tensor& w : m.parameters()) sum = sum + (w * data({}, turn.seed())).sin().sum();
    return sum;
  };
  for (int stage = 0; stage <= 3; ++stage) {
    expect_twin(make, loss, config_of(stage, kAdamW));
    Engine saver(build(make), config_of(stage));
    saver.save_checkpoint(scratch() / "run");
    Engine loader(build(make, Config(), {}, 2), config_of(3 - stage));
    loader.load_checkpoint(scratch() / "run");
    EXPECT_TRUE(same(loader.state_dict(), saver.state_dict()));
  }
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

}  // namespace
}  // namespace zeroshard::test
