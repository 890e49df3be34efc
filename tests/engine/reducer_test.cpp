#include "engine/reducer.h"

#include "device/streams.h"
#include "model/shard_model.h"
#include "parameter/full_tensor.h"
#include "support/late_backend.h"
#include "support/stack.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Comm, OverlapGivesTheSameBitsWhenCollectivesFinishLate, 3) {
  const Mesh late = late_mesh();
  const auto run = [](const Mesh& mesh, int stage, const std::string& keys) {
    const auto model = build(
        [] {
          return nn::Sequential(nn::Linear(5, 501), nn::Tanh(), nn::Linear(501, 501), nn::Tanh(),
                                nn::Linear(501, 501), nn::Linear(501, 3));
        },
        Config(), {.mesh = mesh});
    Engine engine(model, config_of(stage, kAdamW, keys));
    for (int step = 0; step < 4; ++step) {
      engine.backward(model.ptr()->forward(data({2, 5}, step + rank())).sin().mean());
      engine.step();
    }
    return engine.state_dict();
  };
  for (int stage = 0; stage <= 3; ++stage) {
    for (const std::string& offload : {std::string(), kOffload}) {
      const StateDict expected = run(late, stage, offload + R"("overlap_comm": false,)");
      EXPECT_TRUE(same(run(late, stage, offload), expected)) << stage;
      // On a GPU, this run checks that training also works on a stream other than the default one.
      SideStream(device()).run([&] {
        EXPECT_TRUE(close(run(Mesh(), stage, offload), expected, device().is_cpu() ? 0 : 1e-4))
            << stage;
      });
    }
  }
}

RANKS_TEST(Buckets, EachParameterIsReducedInItsOwnGroups, 4) {
  // The parameters take turns at being sharded over four ranks, over two, and not at all.
  const auto model = bag([](Bag& m) {
    for (int i = 0; i < 6; ++i) {
      const ZeroInit scope(config_of(3, "", shards_over(4 >> i % 3)));
      m.add(text("w", i), torch::ones({7, 3}));
    }
  });
  const std::vector<ModelParameter> listed = shard_model(view_of(*model));
  ParameterStates parameters(listed.begin(), listed.end());
  const TrainingPlan plan =
      make_plan(config_of(3, "", R"("reduce_bucket_size": 1000,)").settings(), {}, world_size());
  Stopwatch stopwatch(device());
  Reducer reducer(parameters, plan, groups_of_model(listed).data, stopwatch);
  reducer.begin_pass();
  for (int i = 0; ParameterState& state : parameters) {
    reducer.take(state, data({7, 3}, 10 * i++ + rank()), 1);
    reducer.add_to_bucket(state, Extent::kWhole);
  }
  reducer.end_pass();
  for (int i = 0; i < 6; ++i) {
    const ShardLayout& layout = parameters[i].sharded->layout();
    EXPECT_EQ(layout.groups->shard.size(), 4 >> i % 3);
    Tensor expected = torch::zeros({7, 3}, device());
    for (int r = 0; r < world_size(); ++r) expected += data({7, 3}, 10 * i + r);
    EXPECT_TRUE(
        close(gather_full_tensor(layout, parameters[i].gradient.reduced, "a gradient"), expected));
  }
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

RANKS_TEST(RunTime, WholeWeightsLetRanksDivergeWithNoGuard, 3) {
  for (int stage = 0; stage < 3; ++stage) {
    expect_twin(
        make_stack,
        [](Stack& m, Turn turn) { return m.loss(turn, {turn.rank, (turn.rank + turn.step) % 3}); },
        config_of(stage, kAdamW, kSmallBuckets));
  }
}

RANKS_TEST(Traps, TransposedParametersAndSparseGradientsTrainRight, 1, 3) {
  const auto make = [] {
    return bag([](Bag& m) {
      m.add("small", torch::randn({7, 5}).t());
      m.add("large", (torch::randn({3001, 7}) * 0.1).t());
      m.add("table", torch::randn({11, 5}));
    });
  };
  const auto loss = [](Bag& m, Turn turn) {
    const Tensor rows = torch::arange(turn.rank, 11, 3, device());
    return torch::embedding(m["table"], rows, -1, false, /*sparse=*/true)
        .mm(m["small"])
        .mm(m["large"])
        .sin()
        .mean();
  };
  expect_twin(make, loss, config_of(3, kSgd), {.sgd = true});
}

struct Layout {
  int stage;
  std::string zero_keys;
};
const std::vector<Layout> kLayouts{{3, ""},
                                   {0, ""},
                                   {3, R"("mics_shard_size": 4,)"},
                                   {2, R"("offload_optimizer": {"device": "cpu"},)"}};

/// Gives each rank the gradient `of_rank(rank)`. Expects every element of the reduced gradient to
/// be within `relative_error` of the mean in fp64.
void expect_mean(const std::string& keys, torch::Dtype dtype,
                 const std::function<Tensor(int)>& of_rank, double relative_error) {
  Tensor mean = torch::zeros({101}, torch::kDouble);
  for (int rank = 0; rank < world_size(); ++rank)
    mean += of_rank(rank).to(dtype).to(torch::kCPU, torch::kDouble) / world_size();
  for (const auto& [stage, zero_keys] : kLayouts) {
    SCOPED_TRACE(text("stage ", stage, ", ", keys, zero_keys));
    const Config config = config_of(stage, keys, zero_keys);
    const auto model =
        build([] { return bag([](Bag& m) { m.add("w", torch::zeros({101})); }); }, config);
    Engine engine(model, config);
    engine.backward(((*model)["w"] * of_rank(rank()).to(device(), dtype)).sum());
    EXPECT_TRUE(
        close(whole(engine.gradient((*model)["w"])) / mean, torch::ones({101}), relative_error));
    const StepResult result = engine.step();
    EXPECT_TRUE(result.applied);
    EXPECT_NEAR(result.gradient_norm / mean.norm().item<double>(), 1, relative_error);
  }
}

RANKS_TEST(Reduction, SixteenRanksLoseNoAccuracyAndDoNotOverflow, 16) {
  if (simulated()) ::setenv("ZEROSHARD_SIMULATOR_GPUS", "16", 1);
  const std::string bf16 = R"("bf16": {"enabled": true},)";
  const std::string fp16 = R"("fp16": {"enabled": true, "loss_scale": 1},)";
  // Rounding to nearest is off by at most 2^-8 of the value in bf16, and 2^-11 in fp16. A mean may
  // be rounded twice: within the ranks that share a shard, and across their replicas.
  const double bf16_error = 2.0 / 256;
  const double fp16_error = 2.0 / 2048;

  // A sum that is rounded at every hop loses all the small terms that follow the large one.
  const auto one_large = [](double large) {
    return [=](int rank) { return torch::where(torch::arange(101) % 16 == rank, large, 1.0); };
  };
  expect_mean(bf16, torch::kBFloat16, one_large(256), bf16_error);
  expect_mean(fp16, torch::kHalf, one_large(2048), fp16_error);

  // The mean of these gradients fits in fp16, but the sum of any two overflows.
  const auto all_large = [](int /*rank*/) { return torch::full({101}, 49152.0); };
  for (const char* more : {"", R"("communication_data_type": "fp16",)",
                           R"("zeroshard": {"master_weights": false},)"}) {
    expect_mean(fp16 + more, torch::kHalf, all_large, fp16_error);
  }
  // These gradients would lose most of their digits if they were divided by 16 in fp16.
  const auto all_small = [](int /*rank*/) { return torch::linspace(6.2e-5, 1.2e-4, 101); };
  expect_mean(fp16, torch::kHalf, all_small, fp16_error);
}

}  // namespace
}  // namespace zeroshard::test
