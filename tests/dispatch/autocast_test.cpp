#include <ATen/autocast_mode.h>

#include "support/stack.h"

namespace zeroshard::test {
namespace {

Tensor autocast_loss(Stack& stack, const Tensor& input) {
  at::autocast::set_autocast_dtype(device().type(), torch::kBFloat16);
  at::autocast::set_autocast_enabled(device().type(), true);
  Tensor x = input;
  for (nn::Linear& layer : stack.layers) x = layer(x).tanh();
  x = x.matmul(stack.layers[0]->weight.t().slice(1, 1));
  at::autocast::set_autocast_enabled(device().type(), false);
  at::autocast::clear_cache();
  EXPECT_EQ(x.scalar_type(), torch::kBFloat16);
  return x.to(torch::kFloat).square().mean();
}

RANKS_TEST(Autocast, AShardedModelTrainsAsAPlainOne, 3) {
  const auto loss = [](Stack& stack, Turn turn) {
    return autocast_loss(stack, data({3, 5}, turn.seed()));
  };
  expect_twin(make_stack, loss, config_of(3, kSgd), {.sgd = true});
}

RANKS_TEST(Autocast, NoCopyOfAWeightIsKeptUntilBackward, 2) {
  const auto stack = build([] { return std::make_shared<Stack>(48, 1024); });
  Engine engine(stack, config_of(3, "", R"("stage3_prefetch_bucket_size": 0,)"));
  const MemoryMeter meter;
  const Tensor loss = autocast_loss(*stack, data({1, 1024}, 0));
  EXPECT_LT(meter.now(), 48) << "the copies of all weights take 96 MiB";
  engine.backward(loss);
}

}  // namespace
}  // namespace zeroshard::test
