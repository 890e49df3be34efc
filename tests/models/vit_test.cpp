#include "models/tiny_models.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Models, TheVitPoolerTakesTheFirstPosition, 2) {
  const auto vit = as<Vit>(from_config(tiny_vit(), kSharded));
  const StateDict weights = whole(vit);
  const Tensor hidden = vit->forward(data({2, 3, 8, 8}, 0));
  EXPECT_TRUE(close(vit->pool(hidden),
                    torch::linear(hidden.select(1, 0).cpu(), weights["pooler.dense.weight"],
                                  weights["pooler.dense.bias"])
                        .tanh()));
}

}  // namespace
}  // namespace zeroshard::test
