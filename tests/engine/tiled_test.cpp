#include "support/common.h"

namespace zeroshard::test {
namespace {

nn::Sequential make_mlp() {
  return nn::Sequential(nn::Linear(5, 11), nn::GELU(), nn::Linear(11, 3));
}

Tensor run_tiled(nn::Sequential mlp, const Tensor& input) {
  return tiled([mlp](const Tensor& tile) mutable { return mlp->forward(tile); }, input,
               mlp->parameters());
}

RANKS_TEST(Tiled, GathersAsOftenForManyTilesAsForFew, 2) {
  const Config config = config_of(3, kSgd, R"("overlap_comm": false,)");
  const nn::Sequential mlp = build(make_mlp, config);
  Engine engine(mlp, config);
  std::vector<int64_t> counts;
  for (const int64_t length : {7, 7, 7, 90}) {
    const int64_t before = collectives();
    engine.backward(run_tiled(mlp, data({1, length + 20 * rank(), 5}, 0)).sum());
    engine.step();
    counts.push_back(collectives() - before);
  }
  EXPECT_EQ(counts[3], counts[2]);
}

RANKS_TEST(Tiled, BackwardDropsWhatForwardDropped, 1) {
  const Tensor input = torch::ones({2, 31, 4}, device()).requires_grad_();
  const Tensor output =
      tiled([](const Tensor& tile) { return torch::dropout(tile, 0.5, true); }, input, {});
  output.sum().backward();
  EXPECT_TRUE(same(input.grad(), output.detach()));
}

RANKS_TEST(Tiled, SumsTheTilesGradientsInFp32, 1) {
  // In bf16, a sum that has reached 1024 would not grow by 4.
  const Tensor weight = torch::ones({1}, device()).to(torch::kBFloat16).requires_grad_();
  const Tensor input = torch::ones({1, 256, 1}, weight.options());
  input.select(1, 0).fill_(1021);
  tiled([weight](const Tensor& tile) { return tile * weight; }, input, {weight}).sum().backward();
  EXPECT_NEAR(weight.grad().item<double>(), 1020 + 255, 8);
}

RANKS_TEST(Tiled, RefusesWhatWouldGiveWrongGradients, 1) {
  nn::Sequential mlp = make_mlp();
  mlp->to(device());
  const Tensor input = data({1, 20, 5}, 0).requires_grad_();
  const auto function = [mlp](const Tensor& tile) mutable { return mlp->forward(tile); };
  EXPECT_ERROR(tiled(function, input, {}).sum().backward(), "not among its weights");
  EXPECT_ERROR(tiled([](const Tensor& tile) { return tile.sum(1, true); }, input, {}),
               "each token");
  const Tensor loss = run_tiled(mlp, input).sum();
  mlp->parameters().front().detach().add_(1);
  EXPECT_ERROR(loss.backward(), "has changed");
}

}  // namespace
}  // namespace zeroshard::test
