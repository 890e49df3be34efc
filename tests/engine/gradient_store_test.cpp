#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(RunTime, GradientsThatShareMemoryStayApart, 1, 2) {
  // Gradients of this size are too large to share a bucket.
  constexpr int64_t kSize = 700'001;
  const auto make = [] {
    return bag([](Bag& m) {
      for (const char* name : {"scale", "a", "b"}) m.add(name, torch::randn({kSize}));
    });
  };
  const auto loss = [](Bag& m, Turn turn) {
    const Tensor x = data({1, kSize}, turn.seed());
    return ((m["scale"] * x + m["a"].unsqueeze(0) + m["b"].unsqueeze(0)) * x).sum() / 100;
  };
  for (const auto& row : combinations({4, 2})) {
    const std::string batch =
        text(R"("gradient_clipping": 0, "train_micro_batch_size_per_gpu": 1,)",
             R"("gradient_accumulation_steps": )", 1 + row[1], ",");
    expect_twin(make, loss, config_of(row[0], kSgd + batch), {.sgd = true, .clipping = 0});
  }
}

}  // namespace
}  // namespace zeroshard::test
