#include "support/common.h"

namespace zeroshard::test {
namespace {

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
  torch::batch_norm(input, {}, {}, (*model)["mean"], (*model)["var"], true, 0.1, 1e-5, false);
  EXPECT_TRUE(close((*model)["mean"], torch::full({3}, 2.71)));
  EXPECT_ERROR(torch::batch_norm(input + rank(), {}, {}, (*model)["mean"], (*model)["var"], true,
                                 0.1, 1e-5, false),
               "mean", "different values");
}

}  // namespace
}  // namespace zeroshard::test
