#include <torch/autograd.h>

#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(TensorParallel, CrossEntropyInPiecesEqualsTheWhole, 1) {
  // These sizes give more logits than the loss keeps for backward, so backward computes some pieces
  // again.
  const Tensor hidden = data({1100, 3}, 1).requires_grad_();
  const Tensor weight = data({17001, 3}, 2).requires_grad_();
  Tensor targets = torch::arange(1100, device()) * 37 % 17001;
  targets = targets.masked_fill(targets % 5 == 0, -100);
  // Compute the reference in fp64, since some BLAS builds round fp32 sums of this length by more
  // than the tolerance.
  const Tensor expected = torch::cross_entropy_loss(
      torch::linear(hidden.to(torch::kDouble), weight.to(torch::kDouble)), targets);
  const Tensor loss = linear_cross_entropy(hidden, weight, targets);
  EXPECT_TRUE(close(loss, expected));
  const auto ours = torch::autograd::grad({loss}, {hidden, weight});
  const auto theirs = torch::autograd::grad({expected}, {hidden, weight});
  for (const size_t i : {0, 1}) EXPECT_TRUE(close(ours[i], theirs[i], 1e-7));
  // On a real GPU this error is a device-side assert, after which the process cannot use the GPU.
  if (device().is_cpu() || simulated()) {
    EXPECT_ERROR(linear_cross_entropy(hidden, weight, targets.abs() + 17000),
                 "outside the vocabulary");
  }
}

}  // namespace
}  // namespace zeroshard::test
