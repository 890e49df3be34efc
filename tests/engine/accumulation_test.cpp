#include "support/language.h"
#include "support/mirror.h"

namespace zeroshard::test {
namespace {

/// The rows of one micro-batch. Some micro-batches have none, and the mean over those is not a
/// number.
Tensor rows_of(int step, int micro, int rank) {
  return data({(step + 2 * micro + 3 * rank) % 5, 5}, Turn{step, micro, rank}.seed());
}

RANKS_TEST(Accumulation, WeightsGiveTheMeanOverAllRows, 1, 3) {
  for (int stage = 0; stage <= 3; ++stage) {
    Mirror both(stage, micro_batches(3));
    for (int step = 0; step < 4; ++step) {
      // The third update comes after only two micro-batches.
      const int count = step == 2 ? 2 : 3;
      Tensors all;
      StepResult result;
      for (int micro = 0; micro < count; ++micro) {
        const Tensor rows = rows_of(step, micro, rank());
        both.engine->backward({both.model->run(rows, {0, 1, 2, 3}).square().mean(),
                               static_cast<double>(rows.size(0))});
        if (micro + 1 < count) both.engine->step();
        for (int other = 0; other < world_size(); ++other)
          all.push_back(rows_of(step, micro, other));
      }
      const Tensor loss = both.twin->run(torch::cat(all), {0, 1, 2, 3}).square().mean();
      loss.backward();
      EXPECT_TRUE(close(both.engine->gradient(both.model->layers[0]->weight),
                        both.twin->layers[0]->weight.grad()));
      result = count == 3 ? both.engine->step() : both.engine->end_accumulation();
      both.twin_step();
      ASSERT_TRUE(result.applied);
      EXPECT_NEAR(result.loss, loss.item<double>(), 1e-6);
    }
    EXPECT_TRUE(both.agree()) << "stage " << stage;
  }
}

RANKS_TEST(Accumulation, EqualWeightsChangeNoBitAndResumeExactly, 2) {
  const Config config = config_of(
      3, kAdamW + kTwoMicroBatches + R"("fp16": {"enabled": true, "initial_scale_power": 10},)");
  const auto run = [&](const std::function<std::optional<double>(int)>& weight, bool resumes) {
    const auto net = build(make_net, config);
    std::optional<Engine> engine(std::in_place, net, config);
    for (int i = 0; i < 8; ++i) {
      if (i == 4 && resumes) {
        engine->save_checkpoint(scratch() / "run");
        engine.emplace(net, config);
        engine->load_checkpoint(scratch() / "run");
      }
      const Tensor loss = net->loss({i, 0, rank()});
      const std::optional<double> given = weight(i);
      given ? engine->backward({loss, *given}) : engine->backward(loss);
      EXPECT_FALSE(engine->step().skipped) << "large weights must not overflow fp16";
    }
    return engine->state_dict();
  };
  EXPECT_TRUE(
      same(run([](int) { return 30000; }, false), run([](int) { return std::nullopt; }, false)));
  const auto falling = [](int i) { return 30000 - 999 * i + rank(); };
  EXPECT_TRUE(same(run(falling, true), run(falling, false)));
}

RANKS_TEST(Accumulation, TheModelsLossesCountTheirLabelledTokens, 2, 4) {
  const Mesh mesh({world_size() / 2});
  const Config config = config_of(
      3, R"("gradient_clipping": 0, "optimizer": {"type": "SGD", "params": {"lr": 0.5}},)" +
             kTwoMicroBatches);
  const auto model = build_on(mesh, odd_model(true), config);
  Engine engine(model, config);
  const auto twin = models::as<LanguageModel>(models::from_config(odd_model(true)));
  twin->to(device());
  assign(twin, engine.state_dict());
  // Batch 0 has no labelled token.
  const auto targets = [](int batch) {
    return words(9 + batch).index_fill(1, torch::arange(6 - 2 * batch, device()), -100);
  };
  StepResult result;
  for (int micro = 0; micro < 2; ++micro) {
    const int batch = 2 * micro + mesh.data_rank();
    const WeightedLoss loss = model->weighted_loss(words(batch), targets(batch));
    EXPECT_EQ(loss.weight, 4 * batch);
    EXPECT_EQ(loss.mean.item<double>() == 0, batch == 0);
    engine.backward(loss);
    result = engine.step();
  }
  const Tensor logits = twin->forward(torch::cat({words(1), words(2), words(3)}));
  const Tensor loss = torch::cross_entropy_loss(
      logits.flatten(0, 1), torch::cat({targets(1), targets(2), targets(3)}).flatten());
  loss.backward();
  torch::optim::SGD(twin->parameters(), 0.5).step();
  EXPECT_NEAR(result.loss, loss.item<double>(), 1e-5);
  EXPECT_TRUE(close(engine.state_dict(), whole(twin)));
}

RANKS_TEST(Accumulation, AShortWindowTakesTheMeanOfItsMicroBatches, 3) {
  for (int stage = 0; stage <= 3; ++stage) {
    Mirror both(stage, micro_batches(4));
    int batch = 0;
    for (const int count : {2, 4, 1, 3}) {
      for (int micro = 0; micro < count; ++micro) {
        both.backward(stack_loss(++batch), 1.0 / count);
        EXPECT_EQ(both.engine->step().applied, micro == 3);
      }
      const StepResult result = both.engine->end_accumulation();
      EXPECT_EQ(result.applied, count < 4);
      EXPECT_FALSE(result.skipped);
      both.twin_step();
    }
    EXPECT_EQ(both.engine->steps(), 4);
    EXPECT_TRUE(both.agree()) << "stage " << stage;
    both.engine->save_checkpoint(scratch() / "run");
  }
}

RANKS_TEST(Accumulation, WithNoGradientNothingMoves, 2) {
  const auto model = build(make_stack);
  Engine engine(model, config_of(3, kAdamW), {.schedule = [](int64_t updates) {
                  return 1.0 / static_cast<double>(1 + updates);
                }});
  const StateDict before = engine.state_dict();
  EXPECT_TRUE(engine.step().skipped);
  engine.backward({model->loss({}, {0, 1}) * NAN, 0});
  const StepResult result = engine.step();
  EXPECT_TRUE(result.skipped && !result.applied && result.loss == 0);
  EXPECT_EQ(engine.steps(), 0);
  EXPECT_TRUE(same(engine.state_dict(), before));
  engine.backward(model->loss({}, {0, 1}));
  EXPECT_EQ(engine.step().learning_rate, 0.01);
}

RANKS_TEST(Accumulation, WrongWeightsAreExplained, 2) {
  Mirror both(3, kTwoMicroBatches);
  const auto loss = [&] { return both.model->loss({}, {0}); };
  for (const double weight : std::initializer_list<double>{-1, NAN, INFINITY})
    EXPECT_ERROR(both.engine->backward({loss(), weight}), "weight", "0 or more");
  both.engine->backward({loss(), 3});
  EXPECT_ERROR(both.engine->backward({loss(), 4}), "3 and 4", "engine.step()");
  both.engine->step();
  EXPECT_ERROR(both.engine->backward(loss()), "with and without a weight");
}

}  // namespace
}  // namespace zeroshard::test
