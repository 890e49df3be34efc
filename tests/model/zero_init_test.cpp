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

}  // namespace
}  // namespace zeroshard::test
