#include "support/common.h"

namespace zeroshard::test {
namespace {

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

RANKS_TEST(Init, BadInitializerArgumentsFailAtOnce, 1) {
  const auto layer = build([] { return nn::Linear(3, 3); });
  EXPECT_ERROR(layer->weight.detach().normal_(0, -1), "std >= 0");
  EXPECT_ERROR(layer->weight.detach().uniform_(1, 0), "from <= to");
  EXPECT_ERROR(layer->weight.detach().bitwise_and_(1), "Float");
  EXPECT_ERROR(layer->weight.detach().resize_({100}), "sharded");
  EXPECT_ERROR(ZeroInit({.dtype = torch::kInt}), "fp32");
}

}  // namespace
}  // namespace zeroshard::test
