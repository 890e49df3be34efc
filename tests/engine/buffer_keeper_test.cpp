#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Recompute, BatchNormCountsEachBatchOnceAndAHooksWriteStays, 2) {
  const auto run = [](bool recomputes) {
    const auto model = build(
        [] { return nn::Sequential(nn::Linear(5, 7), nn::BatchNorm1d(7), nn::Linear(7, 5)); });
    const Tensor seen = model.ptr()->register_buffer("seen", torch::zeros({}));
    Engine engine(model, Config());
    const auto block = [&](const Tensor& x) { return model.ptr()->forward(x); };
    Tensor x = data({4, 5}, rank());
    for (int i = 0; i < 3; ++i) {
      x = recomputes ? recompute(block, x) : block(x);
      x.register_hook([&](const Tensor&) { seen.add_(1); });
    }
    engine.backward(x.square().mean());
    EXPECT_EQ(seen.item<double>(), 3);
    return engine.local_state_dict();
  };
  EXPECT_TRUE(close(run(true), run(false)));
}

}  // namespace
}  // namespace zeroshard::test
