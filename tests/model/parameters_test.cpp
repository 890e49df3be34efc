#include "parameter/sharded_parameter.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Init, AParameterKeepsItsShapeAndHasAnIdAndARange, 1, 3) {
  const auto layer = build([] { return nn::Linear(13, 7); });
  EXPECT_EQ(layer->weight.sizes(), (std::vector<int64_t>{7, 13}));
  EXPECT_EQ(layer->weight.device(), device());
  const ShardInfo weight = info(layer->weight).value();
  EXPECT_EQ(info(layer->bias).value().id, weight.id + 1);
  EXPECT_TRUE(agreed(torch::tensor(weight.id)));
  EXPECT_FALSE(ShardedParameter::of(layer->weight)->store().padded().defined());
  EXPECT_NEAR(Mesh().mean(torch::tensor(weight.numel)).item<double>() * world_size(), 91, 1e-4);
  EXPECT_TRUE(same(local_shard(layer->weight),
                   whole(layer->weight).flatten().narrow(0, weight.offset, weight.numel)));
  EXPECT_FALSE(info(torch::ones({3})));
  EXPECT_ERROR(local_shard(torch::ones({3})), "ordinary");
}

}  // namespace
}  // namespace zeroshard::test
