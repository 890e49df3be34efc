#include "support/twin.h"

namespace zeroshard::test {
namespace {

std::shared_ptr<Bag> two_weights() {
  return bag([](Bag& m) {
    m.add("matrix", torch::ones({5, 7}));
    m.add("vector", torch::ones({7}));
  });
}

Tensor loss_of(const Tensors& weights) { return (weights[0] * weights[1]).sum(); }

RANKS_TEST(UnguardedWrites, AllRanksThatWriteAlikeChangeAWeightOnce, 1, 3) {
  for (const Config& config : {config_of(3), config_of(3, "", kOffload), config_of(1)}) {
    const auto model = build(two_weights);
    const Tensors weights = model->parameters();
    Engine engine(model, config);
    const torch::NoGradGuard no_grad;
    for (const Tensor& weight : weights) weight.mul_(3);
    weights[0][4].zero_();
    if (world_size() > 1) {
      EXPECT_ERROR(weights[0].fill_(rank()), "ranks 0 and 1", "matrix");
    }
    Tensor expected = torch::full({5, 7}, 3.0);
    expected[4] = 0;
    EXPECT_TRUE(same(engine.state_dict()["matrix"], expected));
    EXPECT_EQ(loss_of(weights).item<double>(), 4 * 7 * 9);
  }
}

RANKS_TEST(UnguardedWrites, OneRankSwapsWeightsWhileTheOthersTrainOnTheOldOnes, 3) {
  const auto model = build(two_weights);
  const Tensors weights = model->parameters();
  Optimizer optimizer(model, torch::optim::SGD(weights, 0.125));
  if (rank() == 1) {
    const torch::NoGradGuard no_grad;
    for (const Tensor& weight : weights) weight.fill_(2);
    EXPECT_EQ(loss_of(weights).item<double>(), 35 * 4);
    for (const Tensor& weight : weights) weight.fill_(1);
  }
  const Tensor loss = loss_of(weights);
  EXPECT_EQ(loss.item<double>(), 35);
  loss.backward();
  optimizer.step();
  EXPECT_TRUE(close(optimizer.engine().state_dict()["matrix"], torch::full({5, 7}, 0.875)));
}

RANKS_TEST(UnguardedWrites, MasterWeightsTakeACopyUnrounded, 2) {
  const auto model = build(two_weights);
  Engine engine(model, config_of(3, R"("bf16": {"enabled": true},)"));
  const Tensor values = data({5, 7}, 1).to(torch::kFloat);
  const torch::NoGradGuard no_grad;
  if (rank() == 1) model->parameters()[0].copy_(values);
  EXPECT_TRUE(same(engine.state_dict()["matrix"], values));
}

RANKS_TEST(UnguardedWrites, AStepOfAnotherOptimizerIsRefused, 2) {
  const auto model = build(two_weights);
  const Tensors weights = model->parameters();
  Optimizer optimizer(model, torch::optim::SGD(weights, 0.1));
  torch::optim::SGD other(weights, 0.1);
  loss_of(weights).backward();
  EXPECT_ERROR(other.step(), "matrix", "between a backward pass and its update");
  optimizer.zero_grad();
  const torch::NoGradGuard no_grad;
  weights[0].zero_();
  EXPECT_EQ(loss_of(weights).item<double>(), 0);
}

}  // namespace
}  // namespace zeroshard::test
