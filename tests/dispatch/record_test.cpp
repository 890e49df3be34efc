#include "support/common.h"

namespace zeroshard::test {
namespace {

void reinitialize(const nn::Sequential& layers) {
  const torch::NoGradGuard no_grad;
  const auto weights = layers->parameters();
  weights[0].fill_(0.25);
  weights[1].data().normal_(0, 1e-3);
  weights[2].mul_(0.125);
  nn::init::eye_(weights[3]);
}

RANKS_TEST(Init, AParentsInitializerTakesEffectInsideTheScopeOrAfterIt, 1, 3) {
  const auto make = [] {
    nn::Sequential layers;
    for (int i = 0; i < 4; ++i) layers->push_back(nn::Linear(nn::LinearOptions(13, 7).bias(false)));
    return layers;
  };
  const StateDict inside = expect_reference_values([&] {
    auto layers = make();
    reinitialize(layers);
    return layers;
  });
  EXPECT_TRUE(same(inside["0.weight"], torch::full({7, 13}, 0.25)));
  EXPECT_NEAR(inside["1.weight"].std().item<double>(), 1e-3, 4e-4);
  EXPECT_TRUE(same(inside["2.weight"], whole(build(make))["2.weight"] * 0.125));
  EXPECT_TRUE(same(inside["3.weight"], torch::eye(7, 13)));
  for (const bool allocated : {false, true}) {
    const auto after = build(make);
    if (allocated) shard(after);
    reinitialize(after);
    EXPECT_TRUE(same(whole(after), inside));
  }
}

RANKS_TEST(Traps, InputsAndStatisticsMadeInAScopeStayLocal, 2) {
  const ZeroInit scope;
  nn::BatchNorm1d norm(3);
  shard(norm);
  const Tensor input = torch::full({10000, 3}, rank() + 1.0, device());
  norm(input);
  EXPECT_FALSE(info(input));
  EXPECT_TRUE(same(input.sum(0), torch::full({3}, 1e4 * (rank() + 1))));
  EXPECT_TRUE(close(norm->running_mean, torch::full({3}, 0.1 * (rank() + 1))));
}

RANKS_TEST(Traps, SmallTensorsAreEagerAndHaveTheSameRandomValues, 2) {
  const auto model = build([] {
    return bag([](Bag& m) {
      m.add("listed", torch::tensor(std::vector<float>{1, 2, 3}));
      const Tensor poked = torch::zeros({3});
      poked.accessor<float, 1>()[1] = 5;
      m.add("poked", poked);
      m.add("scaled", torch::randn({5}) * 0.02);
      m.add("computed", torch::arange(1.0, 9.0).log());
      for (const int64_t size : {100, 100000}) {
        torch::manual_seed(4);
        m.add(text("drawn", size), torch::randn({size}));
        m.add(text("filled", size), torch::empty({size}).uniform_());
      }
    });
  });
  for (const Tensor& parameter : model->parameters()) EXPECT_TRUE(info(parameter));
  const StateDict values = whole(model);
  EXPECT_TRUE(same(values["listed"], torch::tensor({1.F, 2.F, 3.F})));
  EXPECT_TRUE(same(values["poked"], torch::tensor({0.F, 5.F, 0.F})));
  EXPECT_TRUE(same(values["drawn100"], values["drawn100000"].narrow(0, 0, 100)));
  EXPECT_TRUE(same(values["filled100"], values["filled100000"].narrow(0, 0, 100)));
}

RANKS_TEST(Traps, DerivedAndConvertedWeightsNeverBecomeWhole, 2) {
  const auto make = [](int64_t rows) {
    auto model = build([=] {
      return bag([=](Bag& m) {
        m.add("scaled", torch::randn({rows, 4096}) * 0.02 + torch::ones({rows, 4096}));
        m.add("cloned", torch::rand({rows, 4096}).to(torch::kDouble).clone());
      });
    });
    model->to(torch::kBFloat16);
    shard(model);
    return model;
  };
  make(8);
  const MemoryMeter meter;
  const auto model = make(8192);
  EXPECT_LT(meter.peak(), 64 + 32);
  EXPECT_EQ(info((*model)["scaled"]).value().id, 2);
  const Tensor scaled = local_shard((*model)["scaled"]);
  EXPECT_EQ(scaled.scalar_type(), torch::kBFloat16);
  EXPECT_NEAR(scaled.to(torch::kFloat).std().item<double>(), 0.02, 1e-3);
  EXPECT_NEAR(local_shard((*model)["cloned"]).to(torch::kFloat).mean().item<double>(), 0.5, 1e-3);
}

RANKS_TEST(Traps, SeedsAndGeneratorsAreHonoured, 2) {
  const auto draw = [](uint64_t seed, std::optional<uint64_t> own) {
    const auto generator = own ? std::optional(at::detail::createCPUGenerator(*own)) : std::nullopt;
    return whole(build([&] { return torch::randn({20000}, generator).requires_grad_(); }, Config(),
                       {}, seed));
  };
  EXPECT_TRUE(same(draw(1, {}), draw(1, {})));
  EXPECT_FALSE(same(draw(1, {}), draw(2, {})));
  EXPECT_TRUE(same(draw(1, 5), draw(2, 5)));
  EXPECT_FALSE(same(draw(1, 5), draw(1, 6)));
}

}  // namespace
}  // namespace zeroshard::test
