#include "kernels/float_types.h"

#include <bit>

#include "support/common.h"

namespace zeroshard::test {
namespace {

TEST(FloatTypes, Bf16IsRoundedAsLibTorchRoundsIt) {
  for (uint32_t high = 0; high <= UINT16_MAX; ++high) {
    for (const uint32_t low : {0U, 1U, 0x7FFFU, 0x8000U, 0x8001U, 0xFFFFU}) {
      const auto value = std::bit_cast<float>(high << 16 | low);
      c10::BFloat16 rounded{};
      round_into(rounded, value);
      ASSERT_EQ(rounded.x, c10::BFloat16(value).x) << value;
      ASSERT_EQ(std::bit_cast<uint32_t>(widen(rounded)), uint32_t{rounded.x} << 16);
    }
  }
}

}  // namespace
}  // namespace zeroshard::test
