#include "support/stack.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Engine, StageThreeMatchesPlainLibTorchAfterTenSteps, 1, 2, 3, 4) {
  expect_twin(make_net, net_loss, config_of(3, kAdamW), {.steps = 10});
}

TEST(Engine, EveryStagePrecisionOffloadAndOptimizerMatchesTheTwin) {
  struct Precision {
    std::string keys;
    torch::ScalarType dtype;
    bool masters = true;
  };
  const std::vector<Precision> precisions{
      {"", torch::kFloat},
      {R"("bf16": {"enabled": true},)", torch::kBFloat16},
      {R"("fp16": {"enabled": true, "initial_scale_power": 8},)", torch::kHalf},
      {R"("fp16": {"enabled": true, "loss_scale": 128}, "communication_data_type": "fp32",)",
       torch::kHalf},
      {R"("bf16": {"enabled": true}, "zeroshard": {"master_weights": false},)", torch::kBFloat16,
       false}};
  const auto rows = combinations({4, 4, 5, 3, 2, 2});
  for (int size = 1; size <= 4; ++size) {
    on_ranks(size, [&] {
      for (const auto& row : rows) {
        if (row[0] + 1 != size) continue;
        const auto& [keys, dtype, masters] = precisions[row[2]];
        const std::string rest =
            keys + (row[4] == 1 ? kSgd : kAdamW) + (row[5] == 1 ? kTwoMicroBatches : "");
        SCOPED_TRACE(text("stage ", row[1], " ", rest, kOffloads[row[3]]));
        expect_twin(make_net, net_loss, config_of(row[1], rest, kOffloads[row[3]]),
                    {.sgd = row[4] == 1, .dtype = dtype, .masters = masters});
      }
    });
  }
}

RANKS_TEST(Engine, TinyGradientsOfAnFp16ModelSurviveAConfigWithNoPrecision, 2) {
  auto model = [] {
    const ZeroInit scope({.dtype = torch::kHalf});
    return nn::Linear(nn::LinearOptions(5, 3).bias(false));
  }();
  Engine engine(model.ptr(), Config::from_json(R"({"optimizer": {"type": "SGD"}})"));
  // Each element's gradient is 1e-8, which rounds to 0 in fp16.
  const Tensor input = torch::ones({5}, model->weight.options());
  engine.backward(model->forward(input).to(torch::kFloat).sum() * 1e-8);
  EXPECT_NEAR(engine.step().gradient_norm, 1e-8 * std::sqrt(15), 1e-10);
}

struct Stock : nn::Module {
  Tensor loss(Turn turn) {
    Tensor x = norm(conv(data({4, 3, 9}, turn.seed()))).permute({2, 0, 1});
    x = encoder(std::get<0>(lstm(x)));
    return wide(std::get<0>(attention(x, x, x))).sin().mean() +
           attention->in_proj_weight.square().mean();
  }
  nn::Conv1d conv = register_module("conv", nn::Conv1d(nn::Conv1dOptions(3, 7, 3).bias(false)));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(7));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(7, 6));
  nn::TransformerEncoder encoder = register_module(
      "encoder", nn::TransformerEncoder(nn::TransformerEncoderOptions(
                     nn::TransformerEncoderLayerOptions(6, 2).dim_feedforward(11).dropout(0), 2)));
  nn::MultiheadAttention attention = register_module("attention", nn::MultiheadAttention(6, 3));
  // This weight is too large to share a gather or a reduction with other parameters.
  nn::Linear wide = register_module("wide", nn::Linear(6, 40001));
};

RANKS_TEST(Engine, StockModulesAndWeightsUsedDirectlyMatchTheTwin, 3) {
  for (int stage = 0; stage <= 3; ++stage) {
    expect_twin([] { return std::make_shared<Stock>(); }, std::mem_fn(&Stock::loss),
                config_of(stage, kSgd + kTwoMicroBatches), {.sgd = true});
  }
}

RANKS_TEST(Engine, TuningKeysDoNotChangeTheResult, 3) {
  for (const char* keys : {R"("overlap_comm": false,)",
                           R"("reduce_bucket_size": 1, "stage3_prefetch_bucket_size": 1,)",
                           R"("reduce_bucket_size": 5e8, "stage3_prefetch_bucket_size": 5e7,)",
                           R"("stage3_param_persistence_threshold": 60,)"}) {
    expect_twin(make_net, net_loss, config_of(3, kAdamW, keys));
  }
}

RANKS_TEST(Engine, MisuseIsExplained, 1) {
  const auto net = build(make_net);
  net->gain.set_requires_grad(false);
  Engine engine(net, Config());
  EXPECT_ERROR(engine.backward(net->up->bias * 2), "one element");
  EXPECT_ERROR(engine.backward(torch::ones({})), "requires grad");
  {
    const GatheredParameters guard(net->up);
    EXPECT_ERROR(engine.step(), "up.weight", "guard");
  }
  EXPECT_ERROR(engine.gradient(net->gain), "frozen");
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

RANKS_TEST(Engine, ARequestToStopReachesEveryRankAtTheNextUpdate, 1, 3) {
  const auto net = build(make_net);
  Engine engine(net, config_of(3, kTwoMicroBatches));
  std::vector<bool> requested;
  for (int micro = 0; micro < 6; ++micro) {
    if (micro == 2 && rank() == world_size() - 1) engine.request_stop();
    engine.backward(net->loss({}));
    requested.push_back(engine.step().stop_requested);
  }
  EXPECT_THAT(requested, testing::ElementsAre(false, false, false, true, false, false));
}

}  // namespace
}  // namespace zeroshard::test
