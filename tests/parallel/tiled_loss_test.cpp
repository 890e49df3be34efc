#include "support/common.h"

namespace zeroshard::test {
namespace {

Tensor whole_loss(const Tensor& hidden, const Tensor& weight, const Tensor& targets,
                  const LogitOptions& options) {
  Tensor logits = torch::linear(hidden, weight, options.bias) * options.scale;
  if (options.soft_cap > 0) logits = options.soft_cap * torch::tanh(logits / options.soft_cap);
  return torch::cross_entropy_loss(logits, targets, {}, at::Reduction::Sum);
}

RANKS_TEST(TiledLoss, GivesTheLossAndGradientsOfWholeLogits, 1) {
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    const auto dtype = std::array{torch::kFloat, torch::kBFloat16, torch::kHalf}.at(seed % 3);
    const int64_t tokens = 1 + 13 * seed;
    const Tensors given{data({tokens, 7}, seed).to(dtype).requires_grad_(),
                        data({37, 7}, seed + 20).to(dtype).requires_grad_(),
                        data({37}, seed + 40).to(dtype).requires_grad_()};
    Tensors exact;
    for (const Tensor& each : given)
      exact.push_back(each.detach().to(torch::kDouble).requires_grad_());
    const Tensor places = torch::arange(tokens, device());
    const Tensor targets = (places * 5 % 37).masked_fill(places % 4 == 1, -100);
    LogitOptions options{given[2], seed % 2 == 0 ? 1 : 0.3, seed % 4 < 2 ? 0 : 2.5};
    const Tensor loss = tiled_cross_entropy(given[0], given[1], targets, options);
    options.bias = exact[2];
    const Tensor expected = whole_loss(exact[0], exact[1], targets, options);
    (0.3 * loss).backward({}, /*retain_graph=*/true);
    (0.4 * loss).backward();
    EXPECT_ERROR(loss.backward(), "a second time");
    (0.7 * expected).backward();
    const double tolerance = dtype == torch::kFloat ? 1e-5 : dtype == torch::kHalf ? 4e-3 : 3e-2;
    EXPECT_NEAR(loss.item<double>() / expected.item<double>(), 1, tolerance);
    for (size_t i = 0; i < given.size(); ++i) {
      const Tensor& wanted = exact[i].grad();
      EXPECT_LT(((given[i].grad() - wanted).norm() / wanted.norm()).item<double>(), tolerance) << i;
    }
  }
}

RANKS_TEST(TiledLoss, NeverHoldsTheWholeLogits, 1) {
  const Tensor hidden = data({2048, 32}, 0).requires_grad_();
  const Tensor weight = data({4096, 32}, 1).requires_grad_();
  const Tensor targets = torch::arange(2048, device());
  tiled_cross_entropy(hidden.slice(0, 0, 64), weight, targets.slice(0, 0, 64)).backward();
  const MemoryMeter meter;
  tiled_cross_entropy(hidden, weight, targets).backward();
  EXPECT_LT(meter.peak(), 32 / 4);
}

}  // namespace
}  // namespace zeroshard::test
