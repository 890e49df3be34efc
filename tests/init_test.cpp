#include <sys/mman.h>

#include "parameter/managed_storage.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

std::shared_ptr<nn::Module> stock_modules() {
  return bag([](Bag& m) {
    m.register_module("embedding", nn::Embedding(nn::EmbeddingOptions(1201, 17).padding_idx(600)));
    m.register_module("conv", nn::Conv1d(3, 7, 5));
    m.register_module("norm", nn::BatchNorm1d(7));
    m.register_module("lstm", nn::LSTM(5, 3));
    m.register_module("encoder",
                      nn::TransformerEncoder(nn::TransformerEncoderOptions(
                          nn::TransformerEncoderLayerOptions(6, 2).dim_feedforward(3001), 2)));
    m.add("scalar", torch::randn({}));
    m.add("nothing", torch::empty({0, 8}));
  });
}

RANKS_TEST(Init, OneSeedGivesTheSameBitsAtEveryWorldSize, 1, 2, 3, 5) {
  expect_reference_values(stock_modules);
  build(stock_modules);
  const Tensor after_sharded = torch::rand({4});
  build(stock_modules, Config(), {.mesh = Mesh::solo()});
  EXPECT_TRUE(same(torch::rand({4}), after_sharded));
}

RANKS_TEST(Init, AParameterKeepsItsShapeAndHasAnIdAndARange, 1, 3) {
  const auto layer = build([] { return nn::Linear(13, 7); });
  EXPECT_EQ(layer->weight.sizes(), (std::vector<int64_t>{7, 13}));
  EXPECT_EQ(layer->weight.device(), device());
  const ShardInfo weight = info(layer->weight).value();
  EXPECT_EQ(info(layer->bias).value().id, weight.id + 1);
  EXPECT_TRUE(agreed(torch::tensor(weight.id)));
  EXPECT_FALSE(Page::of(layer->weight)->shard.defined());
  EXPECT_NEAR(Mesh().mean(torch::tensor(weight.numel)).item<double>() * world_size(), 91, 1e-4);
  EXPECT_TRUE(same(local_shard(layer->weight),
                   whole(layer->weight).flatten().narrow(0, weight.offset, weight.numel)));
  EXPECT_FALSE(info(torch::ones({3})));
  EXPECT_ERROR(local_shard(torch::ones({3})), "ordinary");
}

RANKS_TEST(Init, ParametersAreBornInTheConfiguredDtypeAndBuffersAreNot, 2) {
  const auto make = [] {
    return bag([](Bag& m) {
      m.register_module("layer", nn::Linear(200, 100));
      m.register_buffer("table", torch::arange(4096.0) + torch::zeros({8, 4096}));
    });
  };
  const auto narrow = build(make, config_of(3, R"("bf16": {"enabled": true},)"));
  EXPECT_EQ((*narrow)["layer.weight"].scalar_type(), torch::kBFloat16);
  EXPECT_EQ(local_shard((*narrow)["layer.weight"]).nbytes(), 100 * 200);
  EXPECT_TRUE(same(whole((*narrow)["layer.weight"]),
                   whole((*build(make))["layer.weight"]).to(torch::kBFloat16)));
  EXPECT_TRUE(same(narrow->buffers()[0], make()->buffers()[0]));
}

RANKS_TEST(Init, OverwrittenInitializersNeverRunAndNoWeightIsSent, 2) {
  const auto layer = build([] {
    nn::Linear made(1000, 1000);
    nn::init::normal_(made->weight, 0, 0.5);
    return made;
  });
  EXPECT_EQ(Page::of(layer->weight)->recipe.describe(), "normal(0, 0.5)");
  shard(layer);
  EXPECT_LT(Mesh().impl().groups(device()).all.bytes_sent(), 1000);
}

RANKS_TEST(Init, PeakMemoryIsTheShardEvenForOneHugeParameter, 2) {
  const auto make = [](int64_t rows) {
    return build([=] {
      nn::Embedding table(nn::EmbeddingOptions(rows, 2048).padding_idx(7));
      table->weight.detach().mul_(0.02).clamp_(-0.04, 0.04);
      return table;
    });
  };
  shard(make(100));
  const MemoryMeter meter;
  const auto table = make(262144);
  EXPECT_LT(meter.peak(), 8);
  shard(table);
  EXPECT_GT(meter.peak(), 1000);
  EXPECT_LT(meter.peak(), 1024 + 32);
}

RANKS_TEST(Init, AnInitializerThatNeedsTheWholeMatrixHoldsOneAtATime, 2) {
  const auto make = [](int count) {
    return build([=] {
      return bag([=](Bag& m) {
        for (int i = 0; i < count; ++i)
          nn::init::orthogonal_(m.add(text("w", i), torch::empty({65536, 16})));
      });
    });
  };
  make(1);
  const MemoryMeter meter;
  const auto model = make(40);
  EXPECT_LT(meter.peak(), 40 * 2 + 40);
}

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

RANKS_TEST(Init, OnlyThePaddingRowIsZeroAndItStaysSo, 3) {
  for (const int64_t row : {0, 3, 7, 10}) {
    const auto table =
        build([=] { return nn::Embedding(nn::EmbeddingOptions(11, 5).padding_idx(row)); });
    Engine engine(table, config_of(3, kAdamW));
    for (int step = 0; step <= 3; ++step) {
      EXPECT_TRUE(same((whole(table->weight) == 0).sum(1), (torch::arange(11) == row) * 5)) << row;
      engine.backward(table.ptr()->forward(torch::arange(11, device())).exp().mean());
      engine.step();
    }
  }
}

RANKS_TEST(Init, StockInitializersSeeLogicalSizes, 1, 3) {
  const StateDict values = expect_reference_values([] {
    return bag([](Bag& m) {
      for (const auto& shape : {std::vector<int64_t>{7, 13}, {5, 3, 3, 3}}) {
        const auto fresh = [&](const char* name) {
          return m.add(text(name, shape.size()), torch::empty(shape));
        };
        nn::init::xavier_uniform_(fresh("xavier"));
        nn::init::kaiming_normal_(fresh("kaiming"));
        nn::init::orthogonal_(fresh("orthogonal"));
      }
      nn::init::dirac_(m.add("dirac", torch::empty({5, 5, 3})));
      nn::init::sparse_(m.add("sparse", torch::empty({10, 3})), 0.5);
      m.add("before", nn::init::orthogonal_(torch::empty({200, 100})));
    });
  });
  EXPECT_NEAR(values["xavier2"].abs().max().item<double>(), std::sqrt(6.0 / 20), 0.05);
  EXPECT_TRUE(close(values["orthogonal2"].mm(values["orthogonal2"].t()), torch::eye(7)));
  EXPECT_TRUE(close(values["before"].t().mm(values["before"]), torch::eye(100)));
  EXPECT_TRUE(same(values["dirac"], nn::init::dirac_(torch::empty({5, 5, 3}))));
  EXPECT_EQ((values["sparse"] == 0).sum().item<int>(), 15);
}

RANKS_TEST(Init, TruncatedNormalGivesFourDifferentShardsUnderOffload, 2) {
  const auto model = build(
      [] {
        return bag([](Bag& m) {
          for (const char* name : {"a", "b"}) {
            m.add(name, torch::empty({100, 100}))
                .detach()
                .uniform_(-0.9545, 0.9545)
                .erfinv_()
                .mul_(std::sqrt(2))
                .clamp_(-2, 2);
          }
        });
      },
      config_of(3, "", R"("offload_param": {"device": "cpu"},)"));
  EXPECT_TRUE(local_shard((*model)["a"]).is_cpu());
  const Tensor shards = torch::cat({whole((*model)["a"]), whole((*model)["b"])}).view({4, -1});
  EXPECT_TRUE(close(torch::corrcoef(shards), torch::eye(4), 0.08));
  EXPECT_NEAR(shards.std().item<double>(), 0.88, 0.02);
}

RANKS_TEST(Init, WritesThroughViewsMatchPlainLibTorch, 1, 3) {
  const auto make = [] {
    return bag([](Bag& m) {
      Tensor w = m.add("w", torch::full({301, 299}, 2.0)).detach();
      w.narrow(1, 5, 100).fill_(3);
      w.t()[7].zero_();
      w.slice(0, 0, 301, 3).mul_(0.5);
      w.fill_diagonal_(9);
      w.index_put_({4, torch::indexing::Slice()}, 1.5);
      w[10].copy_(torch::arange(299.0));
      w.add_(torch::arange(299.0));
      w.narrow(0, 20, 100).sub_(torch::ones({100, 299}));
      w.select(1, 3).copy_(torch::arange(301.0));
      for (int i = 0; i < 700; ++i) w[i % 301].add_(1);
      w.triu_(-250);
    });
  };
  EXPECT_TRUE(same(whole(build(make)), whole(make())));
}

RANKS_TEST(Init, FrozenAndPlainParametersAreAdoptedByShard, 3) {
  const auto model = build([] {
    return bag([](Bag& m) {
      m.add("frozen", torch::randn({200, 100}), false);
      m.add("joined", torch::cat({torch::ones({2, 3}) * rank(), torch::ones({3, 3})}));
      static std::array<float, 4> blob{1, 2, 3, 4};
      m.add("blob", torch::from_blob(blob.data(), {4}));
    });
  });
  shard(model);
  for (const Tensor& parameter : model->parameters())
    EXPECT_LT(info(parameter).value().numel, parameter.numel());
  EXPECT_EQ(whole((*model)["joined"]).sum().item<int>(), 9);
}

RANKS_TEST(Init, BadInitializerArgumentsFailAtOnce, 1) {
  const auto layer = build([] { return nn::Linear(3, 3); });
  EXPECT_ERROR(layer->weight.detach().normal_(0, -1), "std >= 0");
  EXPECT_ERROR(layer->weight.detach().uniform_(1, 0), "from <= to");
  EXPECT_ERROR(layer->weight.detach().bitwise_and_(1), "Float");
  EXPECT_ERROR(layer->weight.detach().resize_({100}), "sharded");
  EXPECT_ERROR(ZeroInit({.dtype = torch::kInt}), "fp32");
}

RANKS_TEST(Init, AdoptingAPlainTensorLeavesTheCallersMemoryAlone, 3) {
  const Tensor shared = torch::full({7}, 1.0 + rank());
  const Tensor other_view = shared.view({7});
  void* mapped = ::mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::vector<float> array(7, static_cast<float>(rank()));
  const auto model = bag([&](Bag& m) {
    m.add("shared", shared.detach());
    m.add("read-only", torch::from_blob(mapped, {7}));
    m.add("array", torch::from_blob(array.data(), {7}));
  });
  shard(model);
  EXPECT_TRUE(same((*model)["shared"], torch::ones({7})));
  EXPECT_TRUE(same((*model)["array"], torch::zeros({7})));
  EXPECT_TRUE(same(other_view, torch::full({7}, 1.0 + rank())));
  EXPECT_THAT(array, testing::Each(rank()));
}

}  // namespace
}  // namespace zeroshard::test
