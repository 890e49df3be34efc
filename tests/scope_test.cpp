#include <latch>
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

RANKS_TEST(Scope, AnInnerScopeInheritsAndWhatItStatesWins, 2) {
  const Config bf16 = config_of(3, R"("bf16": {"enabled": true},)");
  const auto model = build(
      [] {
        nn::Sequential layers;
        const auto add = [&](const Config& config, const InitOptions& options) {
          const ZeroInit inner(config, options);
          layers->push_back(nn::Linear(nn::LinearOptions(4, 4).bias(false)));
        };
        add(Config(), {});
        add(Config(), {.dtype = torch::kFloat});
        add(config_of(3, R"("fp16": {"enabled": true},)"), {});
        add(Config(), {});
        return layers;
      },
      bf16);
  const Engine engine(model, bf16);
  std::vector<torch::ScalarType> dtypes;
  for (const Tensor& weight : model->parameters()) dtypes.push_back(weight.scalar_type());
  EXPECT_EQ(dtypes, (std::vector{torch::kBFloat16, torch::kFloat, torch::kHalf, torch::kBFloat16}));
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
  // Only the two parameters in between took IDs: no optimizer state and no activation did.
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

RANKS_TEST(Scope, IfOneRankThrowsTheOtherGetsAnError, 2) {
  const auto make = [] { return rank() == 1 ? throw Error("out of patience") : make_net(); };
  EXPECT_ERROR(Engine(build(make), Config()), rank() == 1 ? "patience" : "rank 1 exited");
}

RANKS_TEST(Scope, PauseAndOtherThreadsBuildOrdinaryModules, 1) {
  const ZeroInit scope;
  std::thread([] { EXPECT_TRUE(builds_ordinary_modules()); }).join();
  {
    const ZeroInit::Pause pause;
    EXPECT_TRUE(builds_ordinary_modules());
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

RANKS_TEST(Scope, AnExplicitMeshAndDeviceAreUsed, 2) {
  const InitOptions alone{.mesh = Mesh::solo(), .device = torch::kCPU};
  if (rank() == 0) {
    const auto layer = build([] { return nn::Linear(4, 4); }, Config(), alone);
    EXPECT_ERROR(Engine(layer, Config(), {.mesh = Mesh()}), "weight", "another mesh");
    Engine engine(layer, Config(), {.mesh = alone.mesh, .device = alone.device});
    EXPECT_EQ(info(layer->weight).value().numel, 16);
    engine.backward(layer.ptr()->forward(torch::ones({4})).sum());
    EXPECT_TRUE(engine.step().applied);
  }
  expect_twin(make_net, net_loss, config_of(3, kAdamW));
}

RANKS_TEST(Scope, ThreadsMayMakeTheFirstUseOfADeferredBufferTogether, 1) {
  constexpr int64_t kSize = 3'000'001;
  for (int trial = 0; trial < 10; ++trial) {
    const Tensor buffer = build([] { return torch::full({kSize}, 2.0); });
    std::latch ready(4);
    std::array<const void*, 4> addresses{};
    {
      std::vector<std::jthread> threads;
      threads.reserve(addresses.size());
      for (const void*& address : addresses) {
        threads.emplace_back([&] {
          ready.arrive_and_wait();
          EXPECT_EQ(buffer.min().item<float>(), 2);
          address = buffer.const_data_ptr();
        });
      }
    }
    EXPECT_THAT(addresses, testing::Each(buffer.const_data_ptr()));
  }
}

RANKS_TEST(Guard, AWriteThatThrowsHalfwayIsUndoneOnEveryRank, 1, 3) {
  for (const int stage : {0, 1, 3}) {
    const auto net = build(make_net);
    Engine engine(net, config_of(stage, kAdamW));
    const StateDict before = whole(net);
    const int source = world_size() - 1;
    const auto write_half = [&] {
      const GatheredParameters guard(net->up, source);
      if (rank() != source) return;
      net->up->weight.detach().zero_();
      fail("no bias to be found");
    };
    EXPECT_ERROR(write_half(), rank() == source ? "no bias" : text("rank ", source, " threw"));
    EXPECT_TRUE(same(whole(net), before)) << stage;
    EXPECT_TRUE(same(engine.state_dict(), before)) << stage;
  }
}

}  // namespace
}  // namespace zeroshard::test
