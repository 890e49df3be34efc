#include "kernels/squares.h"

#include "kernels/table.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Squares, EqualFp64ForAnyMixOfLengthsAndDtypes, 1) {
  Tensors vectors;
  for (const int64_t count : {int64_t{3}, 2 * kTableTile + 5, int64_t{0}, kTableTile}) {
    // The squares of these fp16 values overflow in fp16.
    for (const auto dtype : {torch::kHalf, torch::kFloat, torch::kBFloat16, torch::kDouble})
      vectors.push_back((data({count}, std::ssize(vectors)) * 900).to(dtype));
  }
  const Tensors parts = partial_squares(vectors);
  double total = 0;
  for (size_t i = 0; i < vectors.size(); ++i) {
    const auto exact = vectors[i].to(torch::kDouble).square().sum().item<double>();
    EXPECT_NEAR(parts[i].sum().item<double>(), exact, exact * 1e-6) << i;
    total += exact;
  }
  EXPECT_NEAR(sum_of_squares(vectors).item<double>(), total, total * 1e-6);
  for (const float bad : {INFINITY, NAN}) {
    vectors[4][-1] = bad;
    EXPECT_FALSE(std::isfinite(sum_of_squares(vectors).item<double>()));
  }
}

}  // namespace
}  // namespace zeroshard::test
