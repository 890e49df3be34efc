#include "kernels/convert.h"

#include <random>

#include "kernels/table.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Convert, CastsPadsScalesAndAddsWithOneRounding, 1) {
  constexpr std::array kDtypes{torch::kFloat, torch::kBFloat16, torch::kHalf};
  std::mt19937 random(1);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  for (const double scale : {1.0, 0.125}) {
    std::vector<Conversion> conversions;
    Tensors expected;
    for (int i = 0; i < 60; ++i) {
      const int64_t count = below(i % 10 == 0 ? 3 * kTableTile : 40);
      const int64_t given = i % 3 == 0 ? count : below(count + 1);
      const Tensor to = data({count}, i).to(kDtypes.at(below(3)));
      const Tensor from = i % 7 == 0 ? Tensor() : data({given}, 100 + i).to(kDtypes.at(below(3)));
      conversions.push_back({to, from, /*adds=*/below(2) == 0});
      const Tensor sum = to.to(torch::kFloat) * (conversions.back().adds ? 1 : 0);
      if (from.defined()) sum.narrow(0, 0, given) += from.to(torch::kFloat) * scale;
      expected.push_back(sum.to(to.scalar_type()));
    }
    convert_all(conversions, scale);
    for (size_t i = 0; i < expected.size(); ++i)
      EXPECT_TRUE(conversions[i].to.equal(expected[i])) << i;
  }
}

}  // namespace
}  // namespace zeroshard::test
