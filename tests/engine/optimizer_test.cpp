#include "support/language.h"

namespace zeroshard::test {
namespace {

using TorchOptimizer = std::unique_ptr<torch::optim::Optimizer>;

/// SGD whose step has the same length for every tensor, and gets shorter with each call.
struct UnitSteps final : torch::optim::SGD {
  explicit UnitSteps(const Tensors& weights)
      : SGD(weights, torch::optim::SGDOptions(0.05).momentum(0.5)) {}
  Tensor step(LossClosure closure) override {
    slowness += growth;
    std::vector<std::pair<Tensor, Tensor>> given;
    for (const auto& group : param_groups()) {
      for (const Tensor& weight : group.params()) {
        const Tensor& gradient = given.emplace_back(weight, weight.grad()).second;
        if (gradient.defined())
          weight.mutable_grad() = gradient / ((gradient.norm() + 0.1) * slowness);
      }
    }
    Tensor loss = SGD::step(closure);
    for (const auto& [weight, gradient] : given) weight.mutable_grad() = gradient;
    return loss;
  }
  int slowness = 1;
  int growth = 1;
};

/// LibTorch lists a tied weight twice, and would then clip and update it twice.
Tensors distinct(const Net& net) {
  Tensors weights;
  for (const auto& each : net.named_parameters()) {
    if (each.key() != "out.weight") weights.push_back(each.value());
  }
  return weights;
}

TorchOptimizer torch_optimizer(int kind, const Tensors& weights) {
  using namespace torch::optim;  // NOLINT(google-build-using-namespace)
  if (kind == 0) return std::make_unique<AdamW>(weights, AdamWOptions(0.01).eps(1e-3));
  if (kind == 1) return std::make_unique<SGD>(weights, SGDOptions(0.1).momentum(0.9));
  if (kind == 2)
    return std::make_unique<Adagrad>(weights, AdagradOptions(0.05).initial_accumulator_value(0.1));
  return std::make_unique<UnitSteps>(weights);
}

/// Returns the norms. A `twin` takes the batches of all ranks.
Tensor run_plain_loop(Net& net, torch::optim::Optimizer& optimizer, bool is_twin) {
  torch::optim::StepLR schedule(optimizer, 1, 0.8);
  std::vector<double> norms;
  for (int step = 0; step < 4; ++step) {
    for (int micro = 0; micro <= step % 2; ++micro) {
      for (int r = 0; r < world_size() && is_twin; ++r)
        (net.loss({step, micro, r}) / world_size()).backward();
      if (is_twin) continue;
      std::optional<Optimizer::NoSync> unsynced;
      if (micro < step % 2) unsynced.emplace(dynamic_cast<Optimizer&>(optimizer));
      net.loss({step, micro, rank()}).backward();
    }
    if (step == 1) nn::utils::clip_grad_value_(distinct(net), 0.2);
    if (step == 2) net.up->weight.grad()[3].mul_(net.up->weight[4].detach());
    norms.push_back(nn::utils::clip_grad_norm_(distinct(net), 0.5));
    optimizer.step();
    schedule.step();
    if (step != 1) optimizer.zero_grad(/*set_to_none=*/step != 2);
  }
  return torch::tensor(norms);
}

RANKS_TEST(PlainLoop, GivesTheTwinsResultsWithAnyOptimizer, 1, 3) {
  for (const auto& row : combinations({4, 4, 3})) {
    SCOPED_TRACE(listing(row));
    const Config config = config_of(row[0], "", kOffloads[row[2]]);
    const auto net = build(make_net, config);
    const auto twin = make_net();
    twin->to(device());
    assign(twin, whole(net));
    Optimizer optimizer(net, torch_optimizer(row[1], distinct(*net)), config);
    const Tensor norms = run_plain_loop(*net, optimizer, false);
    EXPECT_TRUE(
        close(norms, run_plain_loop(*twin, *torch_optimizer(row[1], distinct(*twin)), true), 1e-4));
    EXPECT_TRUE(close(whole(net), whole(twin)));
  }
}

RANKS_TEST(PlainLoop, WorksWithItsStateOnDisk, 2) {
  const auto train_with = [](const std::string& zero) {
    const Config config = config_of(3, "", zero);
    const auto net = build(make_net, config);
    Optimizer optimizer(net, torch::optim::AdamW(distinct(*net)), config);
    run_plain_loop(*net, optimizer, false);
    return whole(net);
  };
  EXPECT_TRUE(close(
      train_with(text(R"("offload_optimizer": {"device": "nvme", "nvme_path": )", scratch(), "},")),
      train_with("")));
}

TEST(PlainLoop, EveryOptimizerResumesAtAnotherWorldSize) {
  const auto run = [](int kind, bool loads) {
    const auto net = build(make_net);
    const auto twin = make_net();
    twin->to(device());
    assign(twin, whole(net));
    const TorchOptimizer plain = torch_optimizer(kind, distinct(*twin));
    TorchOptimizer given = torch_optimizer(kind, distinct(*net));
    // A member of the class is no part of a checkpoint.
    for (auto* each : {plain.get(), given.get()}) {
      if (auto* counting = dynamic_cast<UnitSteps*>(each)) counting->growth = 0;
    }
    Optimizer optimizer(net, std::move(given));
    const auto take_step = [](Net& model, torch::optim::Optimizer& own) {
      own.step([&] {
        own.zero_grad();
        Tensor loss = model.loss({});
        loss.backward();
        return loss;
      });
    };
    const auto step_twin = [&] {
      twin->zero_grad();
      twin->loss({}).backward();
      plain->step();
    };
    if (loads) optimizer.load_checkpoint(scratch() / text(kind));
    take_step(*net, optimizer);
    if (!loads) return void(optimizer.save_checkpoint(scratch() / text(kind)));
    step_twin(), step_twin();
    EXPECT_TRUE(close(whole(net), whole(twin))) << kind;
  };
  for (const bool loads : {false, true}) {
    on_ranks(loads ? 2 : 3, [&] {
      for (int kind = 0; kind < 4; ++kind) run(kind, loads);
    });
  }
}

RANKS_TEST(PlainLoop, ClipsAndUpdatesWholeTensorsUnderTensorParallelism, 4) {
  const auto train_on = [](const Mesh& mesh, const Config& config) {
    const auto model = build_on(mesh, odd_model(false), config);
    Optimizer optimizer(model, UnitSteps(model->parameters()), config);
    for (int step = 0; step < 2; ++step) {
      language_loss(*model, {step}).backward();
      EXPECT_GT(nn::utils::clip_grad_norm_(model->parameters(), 0.1, 2 + step), 0.1);
      optimizer.step();
      optimizer.zero_grad();
    }
    return optimizer.engine().state_dict();
  };
  const StateDict expected = train_on(Mesh::solo(), Config());
  EXPECT_TRUE(close(train_on(Mesh({2}), Config()), expected));
  EXPECT_TRUE(close(train_on(Mesh({2}), config_of(0)), expected));
  EXPECT_TRUE(close(train_on(Mesh(), config_of(3, "", shards_over(2))), expected));
}

RANKS_TEST(PlainLoop, HasTheEnginesCollectivesAndBits, 2) {
  const Config config = config_of(3, kAdamW + R"("gradient_clipping": 0,)");
  const auto first = build(make_net, config);
  const auto second = build(make_net, config);
  Engine engine(first, config);
  Optimizer optimizer(second, config);
  for (int step = 0; step < 3; ++step) {
    const int64_t before = collectives();
    engine.backward(first->loss({step, 0, rank()}));
    const double norm = engine.step().gradient_norm;
    const int64_t between = collectives();
    second->loss({step, 0, rank()}).backward();
    EXPECT_NEAR(nn::utils::clip_grad_norm_(distinct(*second), 1e9), norm, 1e-5);
    optimizer.step();
    optimizer.zero_grad();
    EXPECT_EQ(collectives() - between, between - before);
  }
  EXPECT_TRUE(same(whole(second), whole(first)));
}

RANKS_TEST(PlainLoop, ScalesTheLossUnderFp16, 2) {
  const Config config = config_of(3, R"("fp16": {"enabled": true, "loss_scale": 32768},)");
  const auto norm_of = [](const Config& own) {
    const auto net = build(make_net);
    const Optimizer optimizer(net, own);
    (net->loss({}) * 1e-7).backward();
    return nn::utils::clip_grad_norm_(distinct(*net), 1) / 1e-7;
  };
  EXPECT_NEAR(norm_of(config), norm_of(Config()), 0.02 * norm_of(Config()));
}

RANKS_TEST(PlainLoop, RanksThatDropDifferentGradientsGetAnError, 2) {
  const auto net = build(make_net);
  Optimizer optimizer(net, Config());
  const StateDict before = whole(net);
  net->loss({}).backward();
  if (rank() == 1) net->up->zero_grad();
  EXPECT_ERROR(optimizer.step(), "differ in their calls of zero_grad");
  EXPECT_TRUE(same(whole(net), before));
  EXPECT_ERROR(Optimizer(make_net(), torch::optim::LBFGS(distinct(*net))), "LBFGS");
}

}  // namespace
}  // namespace zeroshard::test
