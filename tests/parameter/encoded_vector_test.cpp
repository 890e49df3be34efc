// Quantized weights and 8-bit moments, through an engine.

#include "support/checkpoints.h"
#include "support/large.h"

namespace zeroshard::test {
namespace {

std::shared_ptr<LanguageModel> frozen_but_for_norms(bool llama, const Config& config,
                                                    const Mesh& mesh) {
  auto model = build_on(mesh, wide_model(llama), config);
  for (const Tensor& parameter : model->parameters())
    parameter.set_requires_grad(parameter.dim() == 1);
  return model;
}

RANKS_TEST(Quantized, WeightsAreThoseOfOneRankAndTrainLikeTheirDecodedTwin, 3) {
  for (const auto& choice : combinations({2, 2, 3, 2})) {
    const bool llama = choice[0] == 0;
    const std::string format = small_window(choice[1] == 0 ? "nf4" : "int8");
    const std::string place = std::array<std::string, 3>{"none", "cpu", "nvme"}.at(choice[2]);
    const Config config =
        config_of(choice[3] == 0 ? 3 : 2, kSgd + format, offloading(place, place));
    SCOPED_TRACE(text(llama, format, place, choice[3]));
    const auto model = frozen_but_for_norms(llama, config, Mesh());
    const auto alone = frozen_but_for_norms(llama, config_of(3, format), Mesh::solo());
    shard(alone);
    Engine engine(model, config);
    EXPECT_TRUE(same(whole(model), whole(alone)));
    EXPECT_FALSE(same(whole(model), whole(build_on(Mesh::solo(), wide_model(llama)))));
    const auto twin = models::from_config(wide_model(llama));
    for (const Tensor& parameter : twin->parameters())
      parameter.set_requires_grad(parameter.dim() == 1);
    expect_same_training(engine, *model, *twin, language_loss, {.steps = 2, .sgd = true});
  }
}

RANKS_TEST(Quantized, WeightsTravelInTheirCodesAndCannotChange, 2) {
  const Config config = config_of(3, small_window("nf4"));
  const auto stack = build([] { return nn::Sequential(nn::Linear(256, 256)); }, config);
  const Tensor weight = stack->parameters().front().set_requires_grad(false);
  Engine engine(stack, config);
  EXPECT_EQ(info(weight)->bytes, 256 * 256 / 2 * 36 / 64);
  const int64_t before = engine.stats().bytes_sent;
  EXPECT_NE(weight.sum().item<float>(), 0);
  EXPECT_EQ(engine.stats().bytes_sent - before, info(weight)->bytes);
  EXPECT_ERROR(GatheredParameters(weight, 0), "0.weight", "quantized");
  weight.set_requires_grad(true);
  EXPECT_ERROR(engine.backward(weight.sum()), "0.weight", "quantized");
}

TEST(Adam8bit, TakesAQuarterOfTheMemoryAndResumesAtAnyWorldSize) {
  const auto run = [](int steps, bool resumes) {
    const Config config = config_of(3, kAdamW8bit + R"("gradient_clipping": 0,)");
    const auto model =
        build([] { return bag([](Bag& self) { self.add("w", torch::randn({131, 77})); }); });
    Engine engine(model, config);
    if (resumes) engine.load_checkpoint(scratch() / "run");
    while (engine.steps() < steps) {
      engine.backward(((*model)["w"] * data({131, 77}, engine.steps()).pow(3)).sum());
      engine.step();
      if (engine.steps() == 3) engine.save_checkpoint(scratch() / "run");
    }
    EXPECT_LT(engine.stats().optimizer_bytes, 2.2 * 131 * 77 / world_size() + 1000);
    return everything(engine, *model);
  };
  // With 1, 2 or 4 ranks the mean of equal gradients is exact.
  on_ranks(2, [&] { remember(run(6, false), "expected"); });
  for (const int size : {1, 4}) {
    on_ranks(size, [&] {
      const StateDict state = run(6, true);
      EXPECT_TRUE(same(state, recall("expected", state)));
    });
  }
}

RANKS_TEST(Adam8bit, FollowsAdamOnHeavyTailedGradients, 1) {
  const auto change = [](const char* type) {
    const auto model =
        build([] { return bag([](Bag& self) { self.add("w", torch::zeros({5000})); }); });
    Engine engine(model, config_of(3, text(R"("gradient_clipping": 0, "optimizer": {"type": ")",
                                           type, "\"},")));
    const Tensor sizes = (2 * data({5000}, 99)).exp();
    for (int step = 0; step < 40; ++step) {
      engine.backward(((*model)["w"] * sizes * (data({5000}, step) + 0.5)).sum());
      engine.step();
    }
    return whole((*model)["w"]);
  };
  const Tensor exact = change("AdamW");
  EXPECT_LT(((change("AdamW8bit") - exact).abs().median() / exact.abs().median()).item<double>(),
            0.1);
}

// Eight rows share each block. On such gradients, the largest step of bitsandbytes 0.51 is 2.5
// times the rate, and its weights are off by 63% of the distance moved.
RANKS_TEST(Adam8bit, StepsStayNearTheRateWhenRowsDifferBySixDecades, 1) {
  const auto train = [](const char* type) {
    const auto model =
        build([] { return bag([](Bag& self) { self.add("w", torch::zeros({256, 32})); }); });
    Engine engine(model, config_of(3, text(R"("gradient_clipping": 0, "optimizer": {"type": ")",
                                           type, R"(", "params": {"lr": 1, "eps": 1e-12,
                                           "weight_decay": 0}},)")));
    const Tensor sizes = torch::pow(10, -3 * (1 + (data({256, 1}, 98) * 100).sin()));
    const Tensor drift = 0.3 * data({256, 32}, 99);
    Tensor before = whole((*model)["w"]);
    double largest = 0;
    for (int step = 0; step < 60; ++step) {
      engine.backward(((*model)["w"] * sizes * (data({256, 32}, step) + drift)).sum());
      engine.step();
      const Tensor after = whole((*model)["w"]);
      largest =
          std::max(largest, (after - std::exchange(before, after)).abs().max().item<double>());
    }
    return std::pair(largest, before);
  };
  const auto [exact_step, exact] = train("AdamW");
  const auto [step, weights] = train("AdamW8bit");
  EXPECT_LT(step, 1.25 * exact_step);
  EXPECT_LT(((weights - exact).norm() / exact.norm()).item<double>(), 0.6);
}

}  // namespace
}  // namespace zeroshard::test
