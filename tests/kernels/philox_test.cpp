#include "kernels/philox.h"

#include "kernels/scalar_lanes.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

// The expected values are the test vectors that the authors of Philox publish.
TEST(Fill, IsPhilox) {
  using Generator = Philox<ScalarLanes>;
  const auto zeros = Generator::words({0, 0, 0, 0}, 0);
  EXPECT_THAT((std::array{zeros.a, zeros.b, zeros.c, zeros.d}),
              testing::ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
  const auto pi =
      Generator::words({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0x299f31d0a4093822);
  EXPECT_THAT((std::array{pi.a, pi.b, pi.c, pi.d}),
              testing::ElementsAre(0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1));
}

TEST(Fill, RadiusIsAccurateOverTheWholeRange) {
  for (uint64_t word = 0; word <= UINT32_MAX; word += 1 + word / 1000) {
    const double u = static_cast<float>(static_cast<float>(word >> 1) + 0.5F) * 0x1p-31;
    ASSERT_NEAR(Philox<ScalarLanes>::radius(word), std::sqrt(-2 * std::log(u)), 2e-6) << word;
  }
  EXPECT_EQ(Philox<ScalarLanes>::radius(UINT32_MAX), 0);
}

}  // namespace
}  // namespace zeroshard::test
