#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Engine, MemoryAndTrafficFollowZerosFormulae, 2, 4) {
  constexpr double kElements = 8 * 512 * 512;
  const double ranks = world_size();
  for (const bool mixed : {false, true}) {
    for (int stage = 0; stage <= 3; ++stage) {
      const Config config =
          config_of(stage, kTwoMicroBatches + (mixed ? R"("bf16": {"enabled": true},)" : ""),
                    R"("stage3_prefetch_bucket_size": 0,)");
      const auto model = build(
          [] {
            return bag([](Bag& m) {
              for (int i = 0; i < 8; ++i) m.add(text("w", i), torch::eye(512));
            });
          },
          config);
      Engine engine(model, config);
      const auto backward = [&] {
        Tensor x = data({1, 512}, 0).to(model->parameters()[0].scalar_type()).requires_grad_();
        for (const Tensor& w : model->parameters()) x = x.mm(w);
        engine.backward(x.mean());
      };
      const int64_t sent_before = engine.stats().bytes_sent;
      backward();
      backward();
      const EngineStats stats = engine.stats();
      const double width = mixed ? 2 : 4;
      SCOPED_TRACE(text("stage ", stage, mixed ? " mixed" : ""));
      EXPECT_EQ(stats.weight_bytes, width * kElements / (stage >= 3 ? ranks : 1));
      EXPECT_EQ(stats.gradient_bytes, 4 * kElements / (stage >= 2 ? ranks : 1));
      EXPECT_EQ(stats.optimizer_bytes, (mixed ? 12 : 8) * kElements / (stage >= 1 ? ranks : 1));
      engine.step();
      backward();
      engine.step();
      // The tables count how often each stage gathers and reduces the whole model in three backward
      // passes and one update. More than two GPUs sum their gradients in fp32.
      // The last of the eight matrices serves both forward and backward.
      const double gathers = std::array{0.0, 1.0, 1.0, 3 * (2 - 1.0 / 8)}.at(stage);
      const double reductions = std::array{2, 1, 3, 3}.at(stage);
      const double sum_width = device().is_cuda() && ranks > 2 ? 4 : width;
      const double expected =
          (gathers * width + reductions * sum_width) * kElements * (ranks - 1) / ranks;
      EXPECT_NEAR(engine.stats().bytes_sent - sent_before, expected, expected * 0.001);
    }
  }
}

}  // namespace
}  // namespace zeroshard::test
