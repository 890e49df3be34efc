#include "kernels/logits.h"

#include <map>

#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Logits, BothPassesEqualFp64ToTheirDtypesPrecision, 1) {
  for (const auto& [dtype, precision] : std::map<torch::Dtype, double>{
           {torch::kFloat, 1e-5}, {torch::kHalf, 1e-3}, {torch::kBFloat16, 8e-3}}) {
    // These widths give rows that are shorter and longer than a block of GPU threads, with and
    // without vectorized loads.
    for (const int64_t columns : {1, 8, 1001, 5000}) {
      SCOPED_TRACE(text(dtype, ", ", columns, " columns"));
      const Tensor logits = (data({7, columns}, columns) * 3 - 20).to(dtype);
      const Tensor exact = logits.to(torch::kDouble).requires_grad_();
      const LogitTerms terms{row_log_sum_exp(logits), data({7, 1}, 1).tanh(),
                             torch::arange(7, device()).unsqueeze(1) * 833 % columns,
                             data({7, 1}, 2).tanh()};
      const Tensor total = exact.logsumexp(1, true);
      EXPECT_TRUE(close(terms.total, total));
      (total * terms.to_total + exact.gather(1, terms.target) * terms.to_target).sum().backward();
      const Tensor gradient = logit_gradient(logits, terms);
      EXPECT_EQ(gradient.scalar_type(), dtype);
      EXPECT_TRUE(close(gradient, exact.grad(), precision));
    }
  }
}

RANKS_TEST(Logits, AnOverflowStaysVisible, 1) {
  const Tensor logits = data({3, 4096}, 1).to(torch::kHalf);
  logits[0][77] = INFINITY;
  logits[1][4095] = NAN;
  EXPECT_TRUE(same(row_log_sum_exp(logits).isfinite(), torch::tensor({{false}, {false}, {true}})));
}

}  // namespace
}  // namespace zeroshard::test
