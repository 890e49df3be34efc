#include "kernels/update.h"

#include "kernels/table.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Update, EachVectorOfALaunchFollowsItsOwnRuleAndDtypes, 1) {
  std::vector<Update> updates;
  Tensors expected;
  for (const auto dtype : {torch::kFloat, torch::kBFloat16, torch::kHalf, torch::kDouble}) {
    for (const int64_t count : {kTableTile + 1, int64_t{0}, int64_t{1}, kTableTile, int64_t{777}}) {
      const auto seed = std::ssize(updates);
      const bool mixed = at::isReducedFloatingType(dtype);
      const Tensor weight = data({count}, seed).to(mixed ? torch::kFloat : dtype);
      const double rate = 0.01 * static_cast<double>(seed + 1);
      updates.push_back(
          {.rule = {.step_size = rate, .keep_first = 0.5, .keep_second = 1, .epsilon = 1},
           .weight = weight,
           .gradient = data({count}, seed + 100).to(seed % 2 == 0 ? dtype : weight.scalar_type()),
           .first = torch::ones_like(weight),
           .second = torch::ones_like(weight),
           .rounded = mixed ? torch::empty_like(weight, dtype) : Tensor()});
      const Tensor gradient = updates.back().gradient.to(torch::kDouble);
      expected.push_back(weight - rate * (0.5 + gradient) / ((1 + gradient.square()).sqrt() + 1));
    }
  }
  fused_update(updates);
  for (size_t i = 0; i < updates.size(); ++i) {
    const Update& update = updates[i];
    EXPECT_TRUE(close(update.weight, expected[i], 1e-6)) << i;
    if (!update.rounded.defined()) continue;
    EXPECT_TRUE(same(update.rounded, update.weight.to(update.rounded.scalar_type()))) << i;
  }
}

}  // namespace
}  // namespace zeroshard::test
