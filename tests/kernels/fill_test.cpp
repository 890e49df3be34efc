#include "kernels/fill.h"

#include "support/common.h"

namespace zeroshard::test {
namespace {

constexpr int64_t kCount = 1 << 22;

Tensor sample(bool normal, uint64_t key, int64_t first = 0, int64_t count = kCount) {
  const Tensor out = torch::empty({count}, device());
  fill_random({.key = key, .normal = normal}, first, out);
  return out.cpu();
}

double average(const Tensor& x) { return x.to(torch::kDouble).mean().item<double>(); }

RANKS_TEST(Fill, EveryPathAndDeviceGivesTheSameBits, 1) {
  constexpr int64_t kTiles = 4099;
  for (const bool normal : {false, true}) {
    // The second range starts just before the counter passes 2^32.
    for (const int64_t first_tile : {int64_t{0}, (int64_t{1} << 28) - 5}) {
      const RandomFill fill{0x0123456789abcdef, normal, 0.25F, 3.F};
      const Tensor on_device = torch::empty({kTiles * kTileElements}, device());
      fill_random(fill, first_tile * kTileElements, on_device);
      for (const FillPath& path : fill_paths()) {
        const Tensor out = torch::empty({kTiles * kTileElements});
        path.run(fill, first_tile, kTiles, out.data_ptr<float>());
        EXPECT_TRUE(same(out, on_device)) << path.name;
      }
    }
  }
}

RANKS_TEST(Fill, AnyRangeIsASliceOfTheWhole, 1) {
  const Tensor all = sample(true, 5, 0, 1000);
  for (int64_t first = 0; first < 200; first += 7) {
    EXPECT_TRUE(same(sample(true, 5, first, 3 * first + 1), all.narrow(0, first, 3 * first + 1)));
  }
}

RANKS_TEST(Fill, NormalHasTheRightMomentsAndTails, 1) {
  const Tensor x = sample(true, 11).to(torch::kDouble);
  const double error = 5 / std::sqrt(kCount);
  EXPECT_NEAR(average(x), 0, error);
  EXPECT_NEAR(average(x.pow(2)), 1, error * std::sqrt(2));
  EXPECT_NEAR(average(x.pow(3)), 0, error * std::sqrt(15));
  EXPECT_NEAR(average(x.pow(4)), 3, error * std::sqrt(96));
  for (const double bound : {0.1, 1.0, 2.0, 3.0, 4.0}) {
    const double tail = std::erfc(bound / std::sqrt(2)) / 2;
    EXPECT_NEAR(average(x > bound), tail, error * std::sqrt(tail)) << bound;
    EXPECT_NEAR(average(x < -bound), tail, error * std::sqrt(tail)) << bound;
  }
  // Elements that are 16 apart are computed from the same two random words, so check that they are
  // uncorrelated.
  for (const int64_t lag : {1, 16, 32, 48, 64}) {
    EXPECT_NEAR(average(x * x.roll(lag)), 0, error) << lag;
    EXPECT_NEAR(average((x * x.roll(lag)).square()), 1, 3 * error * std::sqrt(2)) << lag;
  }
}

RANKS_TEST(Fill, UniformIsFlatAndHalfOpen, 1) {
  const Tensor x = sample(false, 12);
  EXPECT_GE(x.min().item<float>(), 0);
  EXPECT_LT(x.max().item<float>(), 1);
  const Tensor counts = torch::bincount((x * 256).to(torch::kLong)).to(torch::kDouble);
  const double expected = kCount / 256.0;
  EXPECT_NEAR(((counts - expected).square() / expected).sum().item<double>(), 255,
              5 * std::sqrt(2 * 255));
}

RANKS_TEST(Fill, TensorsAndShardsAreIndependent, 2) {
  const auto pair =
      build([] { return nn::Sequential(nn::Embedding(1000, 1000), nn::Embedding(1000, 1000)); });
  const Tensor shards =
      torch::cat({whole(pair->parameters()[0]), whole(pair->parameters()[1])}).view({4, -1});
  EXPECT_TRUE(close(torch::corrcoef(shards), torch::eye(4), 5 / std::sqrt(5e5)));
}

}  // namespace
}  // namespace zeroshard::test
