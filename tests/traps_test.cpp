#include <dlfcn.h>

#include <ATen/autocast_mode.h>
#include <torch/autograd.h>

#include "base/plain_tensors.h"
#include "parameter/managed_storage.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

// Ways in which demand paging could give a wrong answer or crash.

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

RANKS_TEST(Traps, SameSizedWeightsInOppositeOrderAreAnError, 2, 3) {
  diverges_on_purpose();
  const auto model = build([] { return nn::Sequential(nn::Linear(5, 5), nn::Linear(5, 5)); });
  Engine engine(model, Config());
  const StateDict before = engine.local_state_dict();
  const auto step = [&] {
    Tensor x = data({2, 5}, 0);
    for (const int i : {0, 1})
      x = model.ptr()->at<nn::LinearImpl>(rank() == 1 ? 1 - i : i).forward(x);
    engine.backward(x.sum());
    engine.step();
  };
  EXPECT_ERROR(step(), "diverged", "gather 0.", "gather 1.", "rank 1");
  EXPECT_TRUE(same(engine.local_state_dict(), before));
}

RANKS_TEST(Traps, AWriteOnOneRankIsAnError, 2) {
  const auto layer = build([] { return nn::Linear(5, 5); });
  if (rank() == 0) layer->weight.detach().fill_(7);
  EXPECT_ERROR(shard(layer), "weight", "fill(7)", "uniform", "rank 1", "GatheredParameters");
}

RANKS_TEST(Traps, AWriteOnOneRankAfterAllocationIsAnError, 2) {
  const auto layer = build([] { return nn::Linear(5, 5); });
  shard(layer);
  if (rank() == 0) layer->weight.detach().fill_(7);
  diverges_on_purpose();
  // NCCL pairs the calls up, so a rank may learn of the fault only when it next hears from the
  // others.
  EXPECT_ERROR((whole(layer), Mesh().any(true)), "diverged", "initialize weight");
}

RANKS_TEST(Traps, UnderPerRankSeedsEveryRankTakesRankZeros, 3) {
  const auto make = [] {
    return bag([](Bag& m) {
      const Tensor large = m.register_module("large", nn::Linear(200, 101))->weight;
      m.register_buffer("copy", large.detach().clone());
      m.add("small", torch::randn({7}) * 0.1);
      nn::init::orthogonal_(m.add("orthogonal", torch::empty({7, 5})));
    });
  };
  const StateDict expected = whole(build(make, Config(), {}, 100));
  EXPECT_TRUE(same(whole(build(make, Config(), {}, 100 + rank())), expected));
  EXPECT_TRUE(same(expected["copy"], expected["large.weight"]));
}

RANKS_TEST(Traps, MaxNormWritesAlikeOrIsRefused, 2) {
  const auto table = build([] { return nn::Embedding(nn::EmbeddingOptions(5, 9).max_norm(0.5)); });
  const auto look_up = [&] {
    return table.ptr()->forward(torch::full({1}, 4 * rank(), device()).to(torch::kLong));
  };
  look_up();
  const Tensor norms = whole(table->weight).norm(2, {1});
  EXPECT_NEAR(norms[0].item<double>(), 0.5, 1e-5);
  EXPECT_GT(norms[4].item<double>(), 1);
  const Engine engine(table, Config());
  EXPECT_ERROR(look_up(), "weight", "writable");
}

RANKS_TEST(Traps, RawAccessToAbsentDataIsOurError, 2) {
  const auto layer = build([] { return nn::Linear(5, 5); });
  for (int pass = 0; pass < 2; ++pass) {
    EXPECT_ERROR(layer->weight.data_ptr(), "GatheredParameters");
    EXPECT_ERROR((layer->weight.accessor<float, 2>()), "GatheredParameters");
    EXPECT_ERROR(layer->weight.detach().set_(torch::ones({3}).storage()), "set_", "copy_");
    EXPECT_ERROR(torch::save(layer, (scratch() / text(rank())).string()), "save_checkpoint");
    shard(layer);
  }
  const GatheredParameters guard(layer);
  EXPECT_TRUE(has_data(layer->weight));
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

RANKS_TEST(Traps, ModuleToAndTorchLoadKeepParametersSharded, 3) {
  const nn::Linear plain(200, 101);
  const std::string file = scratch() / text("layer", rank());
  plain.ptr()->to(device());
  assign(plain, whole(build([] { return nn::Linear(200, 101); }, Config(), {}, 9)));
  torch::save(plain, file);
  auto layer = build([] { return nn::Linear(200, 101); });
  const int64_t id = info(layer->weight).value().id;
  torch::load(layer, file);
  EXPECT_TRUE(same(whole(layer), whole(plain)));
  layer->to(torch::kDouble);
  EXPECT_EQ(info(layer->weight).value().id, id);
  EXPECT_FALSE(has_data(layer->weight));
  EXPECT_TRUE(same(whole(layer->weight), whole(plain->weight).to(torch::kDouble)));
  const Engine engine(layer, Config());
  EXPECT_ERROR(layer->to(torch::kFloat), "weight", "engine");
}

RANKS_TEST(Traps, AutogradSeesInPlaceOperationsAndUpdates, 2) {
  const auto layer = build([] { return nn::Linear(200, 100); });
  {
    const ZeroInit scope;
    const Tensor sum = torch::ones({100, 200}, device());
    sum.mul_(3).mul_(layer->weight).sum().backward();
    EXPECT_TRUE(
        same(std::exchange(layer->weight.mutable_grad(), {}), torch::full({100, 200}, 3.0)));
  }
  Tensor stale = layer->weight.square().sum();
  layer->weight.detach().mul_(2);
  EXPECT_ERROR(stale.backward(), "modified by an inplace operation");
  Engine engine(layer, Config());
  stale = layer->weight.square().sum();
  engine.backward(layer->weight.sum());
  engine.step();
  EXPECT_ERROR(engine.backward(stale), "modified by an inplace operation");
}

RANKS_TEST(Traps, StockOptimizersAndClippingAreErrors, 2) {
  const auto net = build(make_net);
  torch::optim::SGD stock(net->up->parameters(), 0.1);
  net->loss({}).backward();
  EXPECT_ERROR(stock.step(), "zs::Engine");
  Engine engine(net, Config());
  engine.backward(net->loss({}));
  EXPECT_ERROR(stock.step(), "up.weight", "torch::optim");
  EXPECT_ERROR(nn::utils::clip_grad_norm_(net->parameters(), 1), "clip_grad_norm_");
  EXPECT_ERROR(net->loss({}).backward(), "engine.backward");
  net->zero_grad();
  EXPECT_ERROR(net->loss({}).backward(), "engine.backward");
  EXPECT_TRUE(engine.step().applied);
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

RANKS_TEST(Traps, OverlappingParametersAreRefusedByName, 1) {
  const auto overlapping = build([] {
    return bag([](Bag& m) {
      const Tensor base = torch::zeros({10});
      m.add("left", base.narrow(0, 0, 6).detach());
      m.add("right", base.narrow(0, 4, 6).detach());
    });
  });
  EXPECT_ERROR(shard(overlapping), "left", "right");
  EXPECT_ERROR(shard(bag([](Bag& m) { m.add("wide", torch::zeros({1}).expand({4})); })), "wide",
               "expand");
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

RANKS_TEST(Traps, LastBitsDoNotDependOnCutsOrThreads, 2, 3, 5) {
  at::set_num_threads(1 + rank() % 3);
  expect_reference_values([] {
    return bag([](Bag& m) {
      m.add("sigmoid", torch::randn({100003}).sigmoid());
      m.add("pow", torch::rand({7, 20011}).pow(1.7));
      m.add("sum", torch::randn({70001}, torch::kBFloat16)
                       .add(torch::randn({70001}, torch::kBFloat16), 0.3));
      m.add("small", torch::randn({101})).detach().sigmoid_();
    });
  });
}

RANKS_TEST(Traps, AutogradKeepsNoWholeCopyInTheComputeDtypeOrUnderRecompute, 2) {
  const auto held_after_forward = [](const std::string& precision, bool scales, bool recomputes) {
    const Config config = config_of(3, precision, R"("stage3_prefetch_bucket_size": 0,)");
    const auto model = build(
        [] {
          return bag([](Bag& m) {
            for (int i = 0; i < 12; ++i) m.add(text("w", i), torch::zeros({1024, 1024}));
          });
        },
        config);
    Engine engine(model, config);
    const auto forward = [&] {
      Tensor x = data({1, 1024}, 0).to(model->parameters()[0].scalar_type()).requires_grad_();
      for (const Tensor& w : model->parameters()) {
        const auto layer = [=](const Tensor& input) { return input.mm(scales ? w * 0.5 : w); };
        x = recomputes ? recompute(layer, x) : layer(x);
      }
      return x.sum();
    };
    engine.backward(forward());
    const MemoryMeter meter;
    const Tensor loss = forward();
    return meter.now();
  };
  EXPECT_GT(held_after_forward("", true, false), 40);
  EXPECT_LT(held_after_forward("", true, true), 10);
  EXPECT_LT(held_after_forward(R"("bf16": {"enabled": true},)", false, false), 10);
}

RANKS_TEST(Traps, AutocastGivesThePlainResult, 2) {
  const auto loss = [](Net& net, Turn turn) {
    at::autocast::set_autocast_enabled(device().type(), true);
    Tensor result = net.loss(turn);
    at::autocast::set_autocast_enabled(device().type(), false);
    at::autocast::clear_cache();
    return result;
  };
  expect_twin(make_net, loss, config_of(3, kSgd), {.steps = 1, .sgd = true});
}

RANKS_TEST(Traps, AFirstFaultUnderInferenceModeLeavesTrainableShards, 2) {
  const auto net = build(make_net);
  {
    const c10::InferenceMode inference;
    net->loss({});
  }
  Engine engine(net, config_of(3, kAdamW));
  expect_same_training(engine, *net, *make_net(),
                       [](nn::Module& m, Turn turn) { return m.as<Net>()->loss(turn); }, {});
}

RANKS_TEST(Traps, WritesThatNoSchemaDeclaresAreKept, 2) {
  const auto model = build([] {
    return bag([](Bag& m) {
      m.add("mean", torch::zeros({3}), false), m.add("var", torch::ones({3}), false);
    });
  });
  shard(model);
  const Tensor input = torch::full({2, 3, 4}, 10.0, device());
  torch::batch_norm(input, {}, {}, (*model)["mean"], (*model)["var"], true, 0.1, 1e-5, false);
  EXPECT_TRUE(close((*model)["mean"], torch::ones({3})));
  torch::instance_norm(input, {}, {}, (*model)["mean"], (*model)["var"], true, 0.1, 1e-5, false);
  EXPECT_TRUE(close((*model)["mean"], torch::full({3}, 1.9)));
  const Engine engine(model, Config());
  torch::batch_norm(input, {}, {}, (*model)["mean"], (*model)["var"], false, 0.1, 1e-5, false);
  EXPECT_ERROR(
      torch::batch_norm(input, {}, {}, (*model)["mean"], (*model)["var"], true, 0.1, 1e-5, false),
      "mean");
}

// This program has one copy of the library built in, so the shared one is a second.
RANKS_TEST(Traps, ASecondCopyOfTheLibrarySaysWhatIsWrong, 1) {
  const fs::path library =
      fs::read_symlink("/proc/self/exe").parent_path() / "../lib/libzeroshard.so";
  ASSERT_TRUE(fs::exists(library));
  EXPECT_DEATH(::dlopen(library.c_str(), RTLD_NOW), "second copy of zeroshard");
}

struct Cube : torch::autograd::Function<Cube> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    return x.pow(3);
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    return {gradients[0] * 3 * context->get_saved_variables()[0].square()};
  }
};

RANKS_TEST(Traps, GradientsAreExactThroughViewsFunctionsAndDoubleBackward, 3) {
  const auto make = [] { return bag([](Bag& m) { m.add("w", torch::randn({6, 5}) * 0.5); }); };
  const auto loss = [](Bag& m, Turn turn) {
    const Tensor x = data({2, 3}, turn.seed()).requires_grad_();
    const auto halves = m["w"].chunk(2);
    const Tensor y = x.mm(halves[0]).tanh().mm(Cube::apply(halves[1]).t()).sum();
    return y + torch::autograd::grad({y}, {x}, {}, true, true)[0].square().sum();
  };
  expect_twin(make, loss, config_of(3, kSgd), {.sgd = true});
}

}  // namespace
}  // namespace zeroshard::test
