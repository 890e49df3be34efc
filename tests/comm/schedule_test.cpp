#include "comm/schedule.h"

#include "base/draws.h"
#include "comm/process_groups.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

int64_t exchanges() { return Schedule::get().hosts()->collectives(); }

/// Square matrices, which a pass may apply in any order.
std::shared_ptr<Bag> matrices(int count, int64_t side = 5) {
  return bag([&](Bag& m) {
    for (int i = 0; i < count; ++i) m.add(text("w", i), torch::empty({side, side}).normal_(0, 0.5));
  });
}

struct Pass {
  Tensor loss(const Tensors& weights) const {
    Tensor x = data({2, weights[0].size(0)}, seed);
    for (const int64_t use : uses) {
      const auto layer = [weight = weights[use]](const Tensor& in) {
        return torch::linear(in, weight).sin();
      };
      x = recomputes ? recompute(layer, x) : layer(x);
    }
    return x.square().mean();
  }

  std::vector<int64_t> uses;
  int64_t seed = 0;
  bool recomputes = false;
  bool trains = true;
};

/// Half of the passes follow the model's order and skip some weights, so that routes get used.
Pass draw_pass(Draws& draw, int count) {
  Pass pass{.seed = draw(0, 999), .recomputes = draw(0, 3) == 0, .trains = draw(0, 3) > 0};
  const bool is_in_order = draw(0, 1) == 0;
  for (int64_t i = 0, length = is_in_order ? count : draw(1, 9); i < length; ++i) {
    if (pass.uses.empty() || draw(0, 4) > 0)
      pass.uses.push_back(is_in_order ? i : draw(0, count - 2));
  }
  return pass;
}

std::shared_ptr<Bag> plain_copy(Bag& model) {
  return bag([&](Bag& m) {
    for (const auto& each : whole(model)) m.add(each.key(), each.value().to(device()));
  });
}

RANKS_TEST(Schedule, AnySequencesOfUsesGiveTheTwinsGradients, 2, 3, 4) {
  const std::string disk =
      text(R"("offload_param": {"device": "nvme", "nvme_path": )", scratch(), "},");
  const std::string roomy =
      R"("stage3_max_live_parameters": 1e9, "stage3_max_reuse_distance": 1e9,)";
  const std::vector<Config> configs{
      config_of(3),
      config_of(3, "", roomy),
      config_of(3, "", R"("reduce_bucket_size": 60, "stage3_prefetch_bucket_size": 60,)"),
      config_of(3, "", kOffload),
      config_of(3, "", disk),
      config_of(2),
      config_of(1),
      config_of(0),
      config_of(3, "", shards_over(world_size() == 4 ? 2 : 1))};
  Draws draw;
  for (size_t variant = 0; variant < configs.size(); ++variant) {
    const auto model = build([] { return matrices(7); });
    const auto twin = plain_copy(*model);
    const Tensors own = model->parameters();
    const Tensors theirs = twin->parameters();
    Optimizer optimizer(model,
                        torch::optim::SGD(own, torch::optim::SGDOptions(0.1).weight_decay(0.1)),
                        configs[variant]);
    torch::optim::SGD plain(theirs, torch::optim::SGDOptions(0.1).weight_decay(0.1));
    for (int step = 0; step < (full() ? 60 : 8); ++step) {
      SCOPED_TRACE(text("config ", variant, ", step ", step));
      for (int r = 0; r < world_size(); ++r) {
        for (int64_t passes = draw(0, 2); passes > 0; --passes) {
          const Pass pass = draw_pass(draw, 7);
          const bool syncs = draw(0, 2) > 0;
          const at::AutoGradMode mode(pass.trains);
          const Tensor expected = pass.loss(theirs);
          if (pass.trains) (expected / world_size()).backward();
          if (r != rank()) continue;
          std::optional<Optimizer::NoSync> unsynced;
          if (!syncs) unsynced.emplace(optimizer);
          const Tensor loss = pass.loss(own);
          if (pass.trains) loss.backward();
          EXPECT_TRUE(close(loss, expected));
        }
      }
      for (size_t i = 0; i < own.size() && step % 2 == 1; ++i) {
        const Tensor expected =
            theirs[i].grad().defined() ? theirs[i].grad() : torch::zeros_like(theirs[i]);
        EXPECT_TRUE(close(optimizer.engine().gradient(own[i]), expected)) << i;
      }
      for (torch::optim::Optimizer* each :
           std::array<torch::optim::Optimizer*, 2>{&optimizer, &plain}) {
        each->step();
        each->zero_grad();
      }
    }
    // The decay shows whether a weight that no rank has used was left alone.
    EXPECT_TRUE(close(whole(model), whole(twin))) << variant;
  }
}

RANKS_TEST(Schedule, RanksThatAgreeTakeOneExchangeForEachPassAndOneForTheStep, 3) {
  const auto net = build(make_net);
  Engine engine(net, Config());
  train(engine, *net, 2);
  const int64_t before = exchanges();
  train(engine, *net, 3);
  EXPECT_EQ(exchanges() - before, 3 * 3);
}

RANKS_TEST(Schedule, SkippingATowerCostsNoFurtherCollective, 2) {
  const auto cost = [](const Pass& pass) {
    const auto model = build([] { return matrices(8); });
    Engine engine(model, Config());
    std::pair<int64_t, int64_t> before;
    for (int step = 0; step < 5; ++step) {
      before = {exchanges(), collectives()};
      engine.backward(pass.loss(model->parameters()));
      engine.step();
    }
    return std::pair(exchanges() - before.first, collectives() - before.second);
  };
  const Pass all{{0, 6, 7, 1, 2, 3, 4, 5}};
  const auto expected = cost(all);
  EXPECT_EQ(cost(rank() == 1 ? all : Pass{{0, 1, 2, 3, 4, 5}}), expected);
}

RANKS_TEST(Schedule, AWeightThatNoRankUsesAnyMoreStopsBeingGathered, 2) {
  const auto model = build([] { return matrices(4); });
  shard(model);
  const auto gathers = [&](const Pass& pass) {
    const int64_t before = collectives();
    pass.loss(model->parameters());
    Mesh().any(false);
    return collectives() - before - 1;
  };
  EXPECT_EQ(gathers({{0, 1, 2, 3}}), 4);
  for (int pass = 0; pass < 8; ++pass) gathers({{0, 1, 3}});
  EXPECT_EQ(gathers({{0, 1, 3}}), 3);
}

RANKS_TEST(Schedule, AnOfferSaysWhetherAllRanksHaveCome, 3) {
  Mesh().any(false);
  EXPECT_TRUE(Schedule::get().offer("load"));
  EXPECT_FALSE(Schedule::get().offer(rank() == 2 ? "save" : "load"));
  EXPECT_FALSE(rank() == 0 && Schedule::get().offer("load"));
  EXPECT_TRUE(Mesh().any(rank() == 1));
}

RANKS_TEST(Schedule, ALoopOverOneWeightGathersItOnce, 2) {
  const auto model = build([] { return matrices(2); });
  shard(model);
  const int64_t before = collectives();
  Pass pass{std::vector<int64_t>(3 + 20 * rank(), 1)};
  pass.uses[0] = 0;
  pass.loss(model->parameters());
  EXPECT_EQ(collectives() - before, 2);
}

RANKS_TEST(Schedule, MemoryStaysThatOfTheWindowHoweverTheRanksDiffer, 3) {
  constexpr int64_t kMatrixBytes = 4 * 31 * 31;
  const auto model = build([] { return matrices(24, 31); });
  Engine engine(
      model,
      config_of(
          3, "",
          R"("reduce_bucket_size": 900, "stage3_prefetch_bucket_size": 1900, "stage3_max_live_parameters": 2000,)"));
  Draws draw{std::mt19937(rank())};
  int64_t gathered = 0;
  int64_t gradients = 0;
  const auto measure = [&](const Tensor& /*gradient*/) {
    gathered = std::max(gathered, engine.stats().gathered_bytes);
    gradients = std::max(gradients, engine.stats().gradient_bytes);
  };
  Tensors weights = model->parameters();
  for (int step = 0; step < 6; ++step) {
    std::ranges::shuffle(weights, draw.random);
    Tensor x = data({2, 31}, step);
    for (const Tensor& weight : std::span(weights).first(draw(12, 24))) {
      x = torch::linear(x, weight).sin();
      measure(x);
      x.register_hook(measure);
    }
    engine.backward(x.sum());
    engine.step();
  }
  EXPECT_GT(gathered, 0);
  EXPECT_LT(gathered, 3.3 * kMatrixBytes);
  EXPECT_LT(gradients, (24.0 / 3 + 3) * kMatrixBytes);
}

RANKS_TEST(Schedule, ARankWithNoBatchCountsForNothingAmongWeightedLosses, 3) {
  const auto model = build([] { return matrices(3); });
  const auto twin = plain_copy(*model);
  Engine engine(model, config_of(3, kSgd + kTwoMicroBatches + R"("gradient_clipping": 0,)"));
  torch::optim::SGD plain(twin->parameters(),
                          torch::optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.01));
  const Pass pass{{0, 1, 2}};
  for (int step = 0; step < 3; ++step) {
    if (rank() == step) engine.backward(WeightedLoss(pass.loss(model->parameters()), 7));
    const StepResult result = engine.end_accumulation();
    const Tensor loss = pass.loss(twin->parameters());
    EXPECT_NEAR(result.loss, loss.item<double>(), 1e-5);
    loss.backward();
    plain.step();
    plain.zero_grad();
  }
  EXPECT_TRUE(close(whole(model), whole(twin)));
}

RANKS_TEST(Schedule, ALateGradientDoesNotOutliveZeroGrad, 2) {
  const auto model = build([] { return matrices(4); });
  const auto twin = plain_copy(*model);
  Optimizer optimizer(model, torch::optim::SGD(model->parameters(), 0.1), config_of(2));
  for (int step = 0; step < 3; ++step) {
    // In the last round, rank 0 has left backward when rank 1 strays from the route.
    Pass{rank() == 1 && step == 2 ? std::vector<int64_t>{0, 1, 2, 3} : std::vector<int64_t>{2, 3}}
        .loss(model->parameters())
        .backward();
    optimizer.zero_grad();
  }
  Pass{{3}}.loss(model->parameters()).backward();
  Pass{{3}}.loss(twin->parameters()).backward();
  optimizer.step();
  torch::optim::SGD(twin->parameters(), 0.1).step();
  EXPECT_TRUE(close(whole(model), whole(twin)));
}

RANKS_TEST(Schedule, ABackwardPassThatFailsOnOneRankDropsTheUpdateOnAll, 2) {
  const auto model = build([] { return matrices(3); });
  const StateDict before = whole(model);
  Optimizer optimizer(model, Config());
  const Tensor loss = Pass{{0, 1, 2}}.loss(model->parameters());
  if (rank() == 1) (*model)["w1"].register_hook([](const Tensor&) { fail("no room"); });
  EXPECT_EQ(error_of([&] { loss.backward(); }).find("no room") != std::string::npos, rank() == 1);
  EXPECT_ERROR(optimizer.step(), "backward passes that failed");
  EXPECT_TRUE(same(whole(model), before));
}

RANKS_TEST(Schedule, ARankThatDropsItsModelFirstServesTheOthers, 3) {
  const auto model = build([] { return matrices(3); });
  const auto twin = plain_copy(*model);
  const torch::NoGradGuard no_grad;
  for (int batch = 0; batch <= 2 * rank(); ++batch) {
    const Pass pass{{0, 1, 2}, batch};
    EXPECT_TRUE(close(pass.loss(model->parameters()), pass.loss(twin->parameters())));
  }
}

RANKS_TEST(Schedule, KeptWeightsAreGatheredOnceWithinTheBudget, 2) {
  const auto gathers = [](int64_t matrices_in_budget) {
    const Config config = config_of(
        3, text(R"("zeroshard": {"generation_bytes": )", matrices_in_budget * 4 * 36, "},"));
    const auto model = build([] { return matrices(4, 6); }, config);
    const auto twin = plain_copy(*model);
    Mesh().any(false);
    const int64_t before = collectives();
    const torch::NoGradGuard no_grad;
    {
      const KeepWeights keep;
      for (int token = 0; token < 3 + 7 * rank(); ++token) {
        const Pass pass{{0, 1, 2, 3}, token};
        EXPECT_TRUE(close(pass.loss(model->parameters()), pass.loss(twin->parameters())));
      }
    }
    return collectives() - before;
  };
  EXPECT_EQ(gathers(4), 4);
  EXPECT_EQ(gathers(2), 2 + 2 * 10);
  EXPECT_EQ(gathers(0), 4 * 10);
}

RANKS_TEST(Schedule, AKeptWeightFollowsAnUpdate, 2) {
  const auto model = build([] { return matrices(2); });
  Engine engine(model, config_of(3, kSgd));
  const Pass pass{{0, 1}};
  const KeepWeights keep;
  engine.backward(pass.loss(model->parameters()));
  engine.step();
  const auto twin = bag([&](Bag& m) {
    for (const auto& each : engine.state_dict()) m.add(each.key(), each.value());
  });
  EXPECT_TRUE(close(pass.loss(model->parameters()), pass.loss(twin->parameters())));
}

RANKS_TEST(Schedule, DifferentCollectiveCallsAreNamedOnEveryRank, 3) {
  const auto model = build([] { return matrices(2); });
  Engine engine(model, Config());
  EXPECT_ERROR(rank() == 2 ? void(Mesh().any(true)) : void(engine.step()), "diverged",
               "rank 0 began \"step\"", "rank 2 began \"mesh.any\"");
}

TEST(Schedule, AnExchangeGrowsWithTheLogarithmOfTheRanks) {
  for (const auto& [ranks, doublings] : {std::pair{8, 3}, {4096, 12}}) {
    on_ranks(1, [&] {
      ::setenv("ZEROSHARD_REHEARSE", text("1/", ranks).c_str(), 1);
      const auto net = build(make_net);
      Engine engine(net, Config());
      train(engine, *net, 2);
      const int64_t before = Schedule::get().hosts()->bytes_sent();
      train(engine, *net, 1);
      EXPECT_EQ(Schedule::get().hosts()->bytes_sent() - before, 3 * 64 * doublings);
    });
  }
}

TEST(Schedule, TheMaximumReachesEveryRankInEachTransport) {
  for (const bool gloo : {false, true}) {
    on_ranks(5, [&] {
      if (gloo) ::setenv("ZEROSHARD_BACKEND", "gloo", 1);
      Mesh().any(false);
      std::vector<int64_t> numbers(100'000, -1);
      for (size_t i = rank(); i < numbers.size(); i += 5) numbers[i] = static_cast<int64_t>(i);
      const Together together;
      Mesh().impl().groups(at::kCPU).all.all_max(numbers, "test");
      EXPECT_TRUE(same(torch::tensor(numbers), torch::arange(100'000)));
    });
  }
}

}  // namespace
}  // namespace zeroshard::test
