#include <zeroshard/models.h>

#include "base/json.h"
#include "support/program.h"

namespace zeroshard::test {
namespace {

TEST(Cli, PlanningLlama405BAllocatesNoWeights) {
  on_ranks(1, [&] {
    const int64_t start_up = peak_mib_after("plan --model llama-tiny");
    EXPECT_LE(peak_mib_after("plan --model llama-405b -n 512"), start_up + 100);
  });
}

TEST(Cli, PlanIsWithinFivePercentOfMeasuredModelState) {
  const json::value plan = json::parse(stdout_of("plan --model llama-tiny -n 3 --json"));
  on_ranks(3, [&] {
    for (const json::value& row : plan.at("plans").as_array()) {
      const std::string offload =
          text(row.at("offload") == "none" ? "" : R"("offload_optimizer": {"device": "cpu"},)",
               row.at("offload") == "parameters" ? R"("offload_param": {"device": "cpu"},)" : "");
      const Config config = config_of(
          row.at("stage").to_number<int>(),
          text(R"("train_batch_size": 6, "gradient_accumulation_steps": 2, "bf16": {"enabled": )",
               row.at("precision") != "fp32", "},"),
          offload);
      const auto model = models::as<models::LanguageModel>(
          models::from_config(models::ModelConfig::preset("llama-tiny"), {config}));
      Engine engine(model, config);
      const Tensor tokens = torch::arange(4).view({1, 4});
      for (int micro = 0; micro < 4; ++micro) {
        engine.backward(model->loss(tokens, tokens));
        if (micro < 2) engine.step();
      }
      const EngineStats stats = engine.stats();
      const int64_t total = stats.weight_bytes + stats.gradient_bytes + stats.optimizer_bytes;
      EXPECT_NEAR(row.at("host_bytes").as_int64(), stats.offloaded_bytes,
                  0.05 * stats.offloaded_bytes)
          << row;
      EXPECT_NEAR(row.at("device_bytes").as_int64(), total - stats.offloaded_bytes,
                  0.05 * (total - stats.offloaded_bytes))
          << row;
    }
  });
}

}  // namespace
}  // namespace zeroshard::test
