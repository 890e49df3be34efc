#include "kernels/update.h"

#include "kernels/encoding_math.h"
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

// A GPU loads 16 bytes at a time where the vectors are aligned for that, and one value elsewhere.
RANKS_TEST(Update, AlignedAndUnalignedVectorsGetTheBitsOfTheHost, 1) {
  constexpr int64_t kCount = kTableTile + 2 * kMomentBlock + 13;
  for (const auto kind :
       {UpdateRule::Kind::kAdam, UpdateRule::Kind::kAdam8bit, UpdateRule::Kind::kSgdMomentum}) {
    const auto trained = [&](at::Device place, int64_t offset) {
      const auto shifted = [&](const Tensor& values) {
        return torch::empty({offset + kCount}, values.options().device(place))
            .slice(0, offset)
            .copy_(values);
      };
      const auto moment = [&] {
        const int64_t bytes = ceil_div(kCount, kMomentBlock) * kMomentUnitBytes;
        return kind == UpdateRule::Kind::kAdam8bit ? torch::zeros({bytes}, torch::kByte).to(place)
                                                   : shifted(torch::zeros({kCount}));
      };
      Update update{.rule = {.kind = kind,
                             .step_size = 0.1,
                             .keep_first = 0.9,
                             .keep_second = 0.9,
                             .epsilon = 1e-3},
                    .weight = shifted(data({kCount}, 0)),
                    .first = moment(),
                    .second = moment(),
                    .rounded = shifted(torch::zeros({kCount}, torch::kBFloat16))};
      for (int step = 1; step < 4; ++step) {
        update.gradient = shifted(data({kCount}, step).to(torch::kBFloat16));
        fused_update(std::span(&update, 1));
      }
      return torch::cat({update.weight, update.rounded});
    };
    const Tensor expected = trained(at::kCPU, 0);
    EXPECT_TRUE(same(trained(device(), 0), expected));
    EXPECT_TRUE(same(trained(device(), 1), expected));
  }
}

}  // namespace
}  // namespace zeroshard::test
