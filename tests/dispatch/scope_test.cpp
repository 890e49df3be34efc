#include <thread>

#include "base/plain_tensors.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

bool builds_ordinary_modules() {
  return !info(nn::Linear(4, 4)->weight) && !c10::impl::tls_is_dispatch_key_included(kDispatchKey);
}

std::vector<double> fit(Engine& engine, const nn::Linear& layer, int steps = 3) {
  std::vector<double> losses;
  for (int step = 0; step < steps; ++step) {
    const Tensor loss = layer.ptr()->forward(data({5, 4}, rank())).square().mean();
    engine.backward(loss);
    engine.step();
    losses.push_back(Mesh().mean(loss).item<double>());
  }
  EXPECT_LT(losses.back(), losses.front());
  return losses;
}

RANKS_TEST(Scope, ALinearInTwoNestedScopesHasAnIdAndTrains, 1, 2) {
  const auto layer = build([] {
    const ZeroInit inner(Config{});
    return nn::Linear(4, 4);
  });
  EXPECT_TRUE(info(layer->weight));
  Engine engine(layer, Config());
  fit(engine, layer);
  EXPECT_TRUE(builds_ordinary_modules());
}

RANKS_TEST(Scope, ChildParentAndSiblingAreEachShardedOnce, 3) {
  const auto make = [](bool nested) {
    return bag([=](Bag& m) {
      m.add("own", torch::randn({5, 3}));
      {
        const auto inner = nested ? std::make_unique<ZeroInit>() : nullptr;
        m.register_module("child", nn::Linear(7, 5));
      }
      m.register_module("sibling", nn::Linear(5, 7));
    });
  };
  const auto model = build([&] { return make(true); });
  int64_t id = 0;
  for (const Tensor& parameter : model->parameters()) EXPECT_EQ(info(parameter).value().id, id++);
  EXPECT_TRUE(same(expect_reference_values([&] { return make(true); }),
                   whole(build([&] { return make(false); }))));
  EXPECT_TRUE(builds_ordinary_modules());
}

RANKS_TEST(Scope, EnginesWorkInsideAnOpenScopeAndBesideEachOther, 1, 2) {
  const auto closed = build([] { return nn::Linear(4, 4); });
  Engine reference(closed, Config());
  const auto expected = fit(reference, closed);

  torch::manual_seed(1);
  const ZeroInit outer(Config{});
  const nn::Linear first(4, 4);
  Engine one(first, Config());
  EXPECT_EQ(fit(one, first), expected);
  const auto second = build([] { return nn::Linear(4, 4); });
  // Only the first layer's weight and bias have taken IDs. Optimizer state and activations made in
  // the open scope have not.
  EXPECT_EQ(info(second->weight).value().id, info(first->weight).value().id + 2);
  Engine two(second, Config());
  EXPECT_EQ(fit(two, second), expected);
  EXPECT_EQ(fit(one, first), fit(two, second));
}

void throw_from_third_layer() {
  const ZeroInit outer;
  const nn::Linear first(4096, 4096);
  shard(first);
  const ZeroInit inner({.dtype = torch::kHalf});
  const nn::Linear second(4, 4);
  const ZeroInit::Pause pause;
  fail("the third layer");
}

RANKS_TEST(Scope, AnExceptionThroughAnyDepthRestoresEverything, 2) {
  EXPECT_ERROR(throw_from_third_layer(), "third");
  const MemoryMeter meter;
  EXPECT_ERROR(throw_from_third_layer(), "third");
  EXPECT_GT(meter.peak(), 30);
  EXPECT_LT(meter.now(), 4);
  EXPECT_TRUE(builds_ordinary_modules());
  EXPECT_EQ(torch::get_default_dtype(), torch::kFloat);
  expect_reference_values(make_net);
}

RANKS_TEST(Scope, PauseAndOtherThreadsBuildOrdinaryModules, 1) {
  const ZeroInit scope;
  std::thread([] { EXPECT_TRUE(builds_ordinary_modules()); }).join();
  {
    const ZeroInit::Pause pause;
    EXPECT_TRUE(has_data(nn::Linear(4, 4)->weight));
    EXPECT_FALSE(info(nn::Linear(4, 4)->weight));
    EXPECT_TRUE(info(build([] { return nn::Linear(4, 4); })->weight));
  }
  EXPECT_FALSE(builds_ordinary_modules());
}

RANKS_TEST(Scope, ScopesModelsAndEnginesDieInAnyOrder, 2) {
  std::array order{0, 1, 2, 3};
  for (bool more = true; more; more = std::ranges::next_permutation(order).found) {
    std::array<std::shared_ptr<void>, 4> things{std::make_shared<ZeroInit>(),
                                                std::make_shared<ZeroInit>()};
    auto net = make_net();
    auto engine = std::make_shared<Engine>(net, Config());
    train(*engine, *net, 2);
    const Tensor unfinished = net->loss({});
    things[2] = std::move(net);
    things[3] = std::move(engine);
    for (const int which : order) things.at(which).reset();
    EXPECT_TRUE(builds_ordinary_modules());
  }
  static const ZeroInit kScope;
  static const auto kNet = make_net();
  static Engine engine(kNet, Config());
  train(engine, *kNet, 2);
}

RANKS_TEST(Lifetimes, AScopeOrAPauseMayEndOnAnotherThread, 1) {
  {
    const ZeroInit outer{Config()};
    auto inner = std::make_unique<ZeroInit>(InitOptions{.dtype = torch::kDouble});
    auto pause = std::make_unique<ZeroInit::Pause>();
    std::thread([&] { inner.reset(), pause.reset(); }).join();
    const nn::Linear layer(3, 5);
    EXPECT_TRUE(info(layer->weight));
    EXPECT_EQ(layer->weight.scalar_type(), torch::kFloat);
  }
  EXPECT_FALSE(info(nn::Linear(3, 5)->weight));
}

}  // namespace
}  // namespace zeroshard::test
