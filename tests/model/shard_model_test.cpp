#include "support/common.h"

namespace zeroshard::test {
namespace {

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

}  // namespace
}  // namespace zeroshard::test
