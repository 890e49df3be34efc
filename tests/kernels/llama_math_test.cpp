#include "kernels/llama_math.h"

#include "support/common.h"

namespace zeroshard::test {
namespace {

TEST(LlamaMath, TheExponentialIsAccurateOverItsWholeRange) {
  for (int step = 0; step < 870'000; ++step) {
    const float x = -1e-4F * static_cast<float>(step);
    ASSERT_NEAR(exp_of_negative(x) / std::exp(double{x}), 1, 0x1p-22) << x;
  }
  EXPECT_EQ(swiglu_value(-3e38F, 1.0F), 0);
  EXPECT_EQ(swiglu_value(3e38F, 1.0F), 3e38F);
  EXPECT_TRUE(std::isnan(swiglu_value(NAN, 1.0F)));
  float to_gate = 0;
  float to_up = 0;
  swiglu_slopes(NAN, 1.0F, 1.0F, to_gate, to_up);
  EXPECT_TRUE(std::isnan(to_gate) && std::isnan(to_up));
}

}  // namespace
}  // namespace zeroshard::test
