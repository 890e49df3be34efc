#include <random>

#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Combine, JoinedTensorsAreNeverWholeAndHaveTheirPartsValues, 1, 3) {
  std::mt19937 draw(5);
  for (int round = 0; round < 12; ++round) {
    const int64_t dim = round % 3;
    const bool stacks = round % 2 == 0;
    const auto join = [&](const Tensors& parts) {
      return stacks ? torch::stack(parts, dim) : torch::cat(parts, dim);
    };
    Tensors parts;
    const auto model = build([&] {
      for (uint64_t count = 2 + draw() % 3; count > 0; --count) {
        std::vector<int64_t> shape{3, 7, 1031};
        if (!stacks) shape[dim] += static_cast<int64_t>(draw() % 5);
        parts.push_back(torch::randn(shape));
      }
      return bag([&](Bag& self) { self.add("joined", join(parts)); });
    });
    EXPECT_FALSE(has_data(parts.front()));
    const Tensor joined = whole((*model)["joined"]);
    for (Tensor& part : parts) part = whole(part);
    EXPECT_TRUE(close(joined, join(parts), 0));
  }
}

}  // namespace
}  // namespace zeroshard::test
