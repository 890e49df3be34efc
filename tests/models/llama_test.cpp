#include "models/tiny_models.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Models, RotaryFrequenciesFollowTheFormulaInAnyPrecision, 2) {
  saved(tiny_llama(), "llama");
  for (int i = 0; i < 1000; ++i) torch::full({1 + i % 64}, NAN);
  const auto model = as<Llama>(
      from_pretrained(scratch() / "llama", {.build = {.init = {.dtype = torch::kBFloat16}}}));
  EXPECT_TRUE(close(model->rotary_frequencies(), torch::tensor({1.0, 0.01}), 1e-8));
  EXPECT_TRUE(model->forward(tokens(5, 0)).isfinite().all().item<bool>());
}

}  // namespace
}  // namespace zeroshard::test
