#include "engine/state.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

const std::vector<std::string> kOffloads{"", R"("offload_optimizer": {"device": "cpu"},)",
                                         kOffload};
const std::string kTwoMicroBatches =
    R"("train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2,)";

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
  // Large enough to be gathered and reduced on its own.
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
    EXPECT_EQ(has_all(testing::internal::GetCapturedStderr(), {"outside zs::ZeroInit"}),
              stage == 3 && rank() == 0);
    EXPECT_TRUE(same(whole(net), whole(make(0))));
    EXPECT_EQ(has_data(net->up->weight), stage < 3);
    expect_same_training(engine, *net, *make(0),
                         [](nn::Module& m, Turn turn) { return m.as<Net>()->loss(turn); }, {});
  }
}

RANKS_TEST(Engine, MemoryAndTrafficFollowZerosFormulae, 2, 4) {
  constexpr double kElements = 8 * 512 * 512;
  const double ranks = world_size();
  for (const bool mixed : {false, true}) {
    for (int stage = 0; stage <= 3; ++stage) {
      const Config config =
          config_of(stage, kTwoMicroBatches + (mixed ? R"("bf16": {"enabled": true},)" : ""),
                    R"("stage3_prefetch_bucket_size": 0,)");
      const auto model = build(
          [] {
            return bag([](Bag& m) {
              for (int i = 0; i < 8; ++i) m.add(text("w", i), torch::eye(512));
            });
          },
          config);
      Engine engine(model, config);
      const auto backward = [&] {
        Tensor x = data({1, 512}, 0).to(model->parameters()[0].scalar_type()).requires_grad_();
        for (const Tensor& w : model->parameters()) x = x.mm(w);
        engine.backward(x.mean());
      };
      const int64_t sent_before = engine.stats().bytes_sent;
      backward();
      backward();
      const EngineStats stats = engine.stats();
      const double width = mixed ? 2 : 4;
      SCOPED_TRACE(text("stage ", stage, mixed ? " mixed" : ""));
      EXPECT_EQ(stats.weight_bytes, width * kElements / (stage >= 3 ? ranks : 1));
      EXPECT_EQ(stats.gradient_bytes, 4 * kElements / (stage >= 2 ? ranks : 1));
      EXPECT_EQ(stats.optimizer_bytes, (mixed ? 12 : 8) * kElements / (stage >= 1 ? ranks : 1));
      engine.step();
      backward();
      engine.step();
      // In passes over the model, for three backward passes and one update. More than two GPUs sum
      // their gradients in fp32.
      const double gathers = std::array{0, 1, 1, 3 * 2}.at(stage);
      const double reductions = std::array{2, 1, 3, 3}.at(stage);
      const double sum_width = device().is_cuda() && ranks > 2 ? 4 : width;
      const double expected =
          (gathers * width + reductions * sum_width) * kElements * (ranks - 1) / ranks;
      EXPECT_NEAR(engine.stats().bytes_sent - sent_before, expected, expected * 0.001);
    }
  }
}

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

RANKS_TEST(Engine, ReductionsStartWhileBackwardRuns, 2) {
  const auto net = build(make_net);
  Engine engine(net, config_of(2, "", R"("reduce_bucket_size": 1,)"));
  train(engine, *net, 1);
  const Tensor x = data({2, 5}, 0).requires_grad_();
  const Tensor hidden = x.sin();
  const int64_t before = collectives();
  int64_t during = 0;
  x.register_hook([&](const Tensor&) { during = collectives() - before; });
  engine.backward((net->norm(net->down(net->up(hidden))) * net->gain).sum());
  EXPECT_GE(during, 7);
}

RANKS_TEST(Engine, OptimizerVariantsMatchLibTorchs, 3) {
  using namespace torch::optim;  // NOLINT(google-build-using-namespace)
  const auto expect = [](const std::string& json, const auto& make) {
    SCOPED_TRACE(json);
    expect_twin(make_net, net_loss,
                config_of(2, R"("gradient_clipping": 0, "optimizer": )" + json + ","),
                {.clipping = 0, .optimizer = make});
  };
  expect(
      R"({"type": "adam", "params": {"lr": 0.01, "eps": 1e-6, "betas": [0.8, 0.9], "weight_decay": 0.1}})",
      [](const auto& p) {
        return std::make_unique<AdamW>(
            p, AdamWOptions(0.01).eps(1e-6).betas({0.8, 0.9}).weight_decay(0.1));
      });
  expect(
      R"({"type": "Adam", "params": {"lr": 0.01, "eps": 1e-6, "weight_decay": 0.1, "adam_w_mode": false}})",
      [](const auto& p) {
        return std::make_unique<Adam>(p, AdamOptions(0.01).eps(1e-6).weight_decay(0.1));
      });
  expect(R"({"type": "SGD", "params": {"lr": 0.1}})",
         [](const auto& p) { return std::make_unique<SGD>(p, 0.1); });
  expect(R"({"type": "SGD", "params": {"lr": 0.1, "momentum": 0.8, "dampening": 0.3}})",
         [](const auto& p) {
           return std::make_unique<SGD>(p, SGDOptions(0.1).momentum(0.8).dampening(0.3));
         });
  expect(R"({"type": "SGD", "params": {"lr": 0.1, "momentum": 0.8, "nesterov": true}})",
         [](const auto& p) {
           return std::make_unique<SGD>(p, SGDOptions(0.1).momentum(0.8).nesterov(true));
         });
}

RANKS_TEST(Engine, AnyElementWiseOptimizerPlugsIn, 1, 3) {
  using torch::optim::RMSprop;
  const auto rms = [](const std::vector<Tensor>& p) {
    return std::make_unique<RMSprop>(p,
                                     torch::optim::RMSpropOptions(0.001).eps(1e-4).momentum(0.5));
  };
  for (const std::string& offload : kOffloads) {
    expect_twin(make_net, net_loss, config_of(3, "", offload), {.optimizer = rms},
                {.optimizer = [&](const ParameterGroup& group) { return rms(group.parameters); }});
  }
}

RANKS_TEST(Engine, GroupsHaveTheirOwnRatesAndDecay, 3) {
  const auto net = build(make_net);
  EXPECT_ERROR(Engine(net, Config(), {.groups = {{{net->gain}}, {{net->gain}}}}), "gain",
               "two parameter groups");
  EXPECT_ERROR(Engine(net, Config(), {.groups = {{{torch::ones({2})}}}}), "not a parameter");
  Engine engine(net, config_of(3, kAdamW), {.groups = {{{net->gain}, 0.05, 0.0}}});
  const auto grouped = [](const std::vector<Tensor>& p) {
    using torch::optim::AdamWOptions;
    auto optimizer = std::make_unique<torch::optim::AdamW>(
        std::vector(p.begin() + 1, p.end()), AdamWOptions(0.01).eps(1e-6).weight_decay(0.1));
    optimizer->add_param_group(
        {{p[0]}, std::make_unique<AdamWOptions>(AdamWOptions(0.05).eps(1e-6).weight_decay(0))});
    return optimizer;
  };
  expect_same_training(engine, *net, *make_net(),
                       [](nn::Module& m, Turn turn) { return m.as<Net>()->loss(turn); },
                       {.optimizer = grouped});
}

std::vector<double> rates(const std::string& scheduler, const EngineOptions& options = {}) {
  const auto net = build(make_net);
  Engine engine(net,
                config_of(3, R"("optimizer": {"type": "SGD", "params": {"lr": 0.1}},)" + scheduler),
                options);
  std::vector<double> seen;
  for (int step = 0; step < 8; ++step) {
    engine.backward(net->loss({}));
    seen.push_back(engine.step().learning_rate);
  }
  return seen;
}

RANKS_TEST(Engine, SchedulesFollowDeepSpeeds, 1) {
  const auto near = [](const std::vector<double>& expected) {
    return testing::Pointwise(testing::DoubleNear(1e-6), expected);
  };
  const auto of = [](const char* type, const char* params) {
    return rates(text(R"("scheduler": {"type": ")", type,
                      R"(", "params": {"warmup_num_steps": 4, )", params, "}},"));
  };
  EXPECT_THAT(of("WarmupLR", ""),
              near({0, 0, 0.05, 0.1 * std::log(3) / std::log(4), 0.1, 0.1, 0.1, 0.1}));
  EXPECT_THAT(
      of("WarmupDecayLR",
         R"("warmup_type": "linear", "total_num_steps": 6, "warmup_min_lr": 0.2, "warmup_max_lr": 0.6)"),
      near({0.2, 0.2, 0.3, 0.4, 0.5, 0.6, 0.4, 0.2}));
  EXPECT_THAT(
      of("WarmupCosineLR",
         R"("warmup_type": "linear", "total_num_steps": 6, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1)"),
      near({0, 0.02, 0.04, 0.06, 0.08, 0.055, 0.01, 0.01}));
  EXPECT_THAT(rates("", {.schedule = [](int64_t updates) { return updates < 2 ? 1 : 0.5; }}),
              near({0.1, 0.1, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05}));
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

RANKS_TEST(Engine, TheReduceDtypeSetsTheTraffic, 2) {
  const auto sent = [](const std::string& keys) {
    const auto layer = build([] { return nn::Linear(300, 300); });
    Engine engine(layer, config_of(2, keys));
    const int64_t before = engine.stats().bytes_sent;
    engine.backward(layer->weight.sum() + layer->bias.sum());
    const int64_t bytes = engine.stats().bytes_sent - before;
    EXPECT_TRUE(same(engine.gradient(layer->bias), torch::ones({300})));
    return static_cast<double>(bytes);
  };
  EXPECT_NEAR(sent(R"("communication_data_type": "bf16",)") / sent(""), 0.5, 0.01);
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
  net->gain.set_requires_grad(true);
  EXPECT_ERROR(engine.backward(net->loss({})), "gain", "frozen");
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

}  // namespace
}  // namespace zeroshard::test
