#include "config/plan.h"

#include "config/settings.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

TrainingPlan resolved(const std::string& json, const AutoValues& given = {}, int ranks = 4) {
  return make_plan(Config::from_json(json).settings(), given, ranks);
}

int64_t batch_of(const TrainingPlan& plan) {
  return 4 * plan.micro_batch.value_or(0) * plan.accumulation;
}

TEST(Config, AnyTwoBatchSizesGiveTheThird) {
  const std::array<std::string, 3> keys{R"("train_batch_size": 24,)",
                                        R"("train_micro_batch_size_per_gpu": 2,)",
                                        R"("gradient_accumulation_steps": 3,)"};
  for (size_t left_out = 0; left_out < 3; ++left_out) {
    const std::string others = keys.at((left_out + 1) % 3) + keys.at((left_out + 2) % 3);
    for (const std::string& third :
         {std::string(), keys.at(left_out).substr(0, keys.at(left_out).find(':')) + ": \"auto\""}) {
      const TrainingPlan s = resolved(text("{", others, third, "}"));
      EXPECT_EQ(std::tuple(batch_of(s), s.micro_batch, s.accumulation), std::tuple(24, 2, 3));
    }
  }
  EXPECT_EQ(resolved("{" + keys[0] + "}").micro_batch, 6);
  EXPECT_EQ(batch_of(resolved("{" + keys[1] + "}")), 8);
  EXPECT_ERROR(resolved("{" + keys[2] + "}"), "train_micro_batch_size_per_gpu");
  EXPECT_ERROR(resolved("{" + keys[0] + keys[1] + keys[2] + "}", {}, 5), "(24)", "(2)", "(3)",
               "(5)");
  EXPECT_ERROR(resolved("{" + keys[0] + "}", {}, 48), "(24)", "(48)");
  EXPECT_ERROR(resolved("{" + keys[0] + "}", {.batch_size = 12}), "train_batch_size", "24", "12");
}

TEST(Config, AStageOnlySetsThePlacement) {
  const auto placement = [](int stage, const std::string& zero = "") {
    const TrainingPlan plan = make_plan(config_of(stage, "", zero).settings(), {}, 4);
    return std::tuple(plan.shard_size, plan.reduce_every_micro_batch, plan.reshard_weights,
                      plan.weight_tier, plan.optimizer_tier);
  };
  EXPECT_EQ(placement(0, shards_over(2)),
            std::tuple(1, false, false, Tier::kDevice, Tier::kDevice));
  EXPECT_EQ(placement(1), std::tuple(4, false, false, Tier::kDevice, Tier::kDevice));
  EXPECT_EQ(placement(2, kOffload), std::tuple(4, true, false, Tier::kDevice, Tier::kHost));
  EXPECT_EQ(placement(3, shards_over(2)), std::tuple(2, true, true, Tier::kDevice, Tier::kDevice));
  EXPECT_EQ(placement(3, kOffload), std::tuple(4, true, true, Tier::kHost, Tier::kHost));
}

TEST(Config, MastersExistForMixedPrecisionAndForUploads) {
  const TrainingPlan mixed = resolved(R"({"bf16": {"enabled": true}})");
  EXPECT_EQ(mixed.master_dtype(torch::kBFloat16), torch::kFloat);
  EXPECT_FALSE(mixed.needs_master(torch::kFloat, Tier::kDevice));
  for (const auto dtype : {torch::kBFloat16, torch::kHalf}) {
    EXPECT_TRUE(resolved("{}").needs_master(dtype, Tier::kDevice));
    EXPECT_FALSE(
        resolved(R"({"zeroshard": {"master_weights": false}})").needs_master(dtype, Tier::kDevice));
  }
  const TrainingPlan offloaded = make_plan(config_of(3, "", kOffload).settings(), {}, 4);
  EXPECT_TRUE(offloaded.needs_master(torch::kFloat, Tier::kDevice));
  EXPECT_FALSE(offloaded.needs_master(torch::kFloat, Tier::kHost));
}

RANKS_TEST(Config, BatchSizesUseTheJobsWorldSizeThoughParsedBeforeIt, 4) {
  const Config config =
      Config::from_json(R"({"train_batch_size": 24, "train_micro_batch_size_per_gpu": 2})");
  EXPECT_EQ(Engine(build(make_net, config), config).accumulation_steps(), 3);
}

RANKS_TEST(Config, TheUsualTransformersConfigsTrain, 2) {
  for (const char* name : {"zero2_auto.json", "zero3_auto.json"}) {
    const Config config = Config::from_file(fixture(name));
    const auto net = build(make_net, config);
    AutoValues given;
    EXPECT_ERROR(Engine(net, config, {.automatic = given}), name, "train_micro_batch_size_per_gpu",
                 "auto");
    given.micro_batch_size = 1;
    EXPECT_ERROR(Engine(net, config, {.automatic = given}), "optimizer.params.lr", "learning_rate");
    given.learning_rate = 0.02;
    given.precision = torch::kBFloat16;
    testing::internal::CaptureStderr();
    Engine engine(net, config, {.automatic = given});
    const Engine again(build(make_net), config, {.automatic = given});
    const std::string notices = testing::internal::GetCapturedStderr();
    // Stage 2 also makes the sharded model whole.
    const int expected = name == std::string("zero2_auto.json") ? 2 : 1;
    EXPECT_EQ(std::ranges::count(notices, '\n'), rank() == 0 ? expected : 0) << notices;
    EXPECT_EQ(has_all(notices, {"contiguous_gradients"}), rank() == 0);
    EXPECT_EQ(net->gain.scalar_type(), torch::kBFloat16);
    train(engine, *net, 3);
    EXPECT_DOUBLE_EQ(engine.step().learning_rate, 0.02);
  }
}

TEST(Config, AutoInAnyFieldIsResolvedOrNamed) {
  const std::string json =
      R"({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1,
      "gradient_clipping": 1, "fp16": {"enabled": 1, "loss_scale": 0}, "zero_optimization": {"stage": 3, "reduce_bucket_size": 9},
      "optimizer": {"params": {"lr": 1, "eps": 1, "weight_decay": 1}},
      "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 9, "warmup_num_steps": 2, "warmup_max_lr": 1}}})";
  std::vector<std::string> errors;
  for (size_t at = json.find(": "); at != std::string::npos; at = json.find(": ", at + 1)) {
    if (std::isdigit(json[at + 2]) == 0) continue;
    const std::string error =
        error_of([&] { resolved(std::string(json).replace(at + 2, 1, "\"Auto\"")); });
    if (!error.empty()) errors.push_back(error);
  }
  EXPECT_THAT(errors, testing::ElementsAre(testing::HasSubstr("optimizer.params.lr"),
                                           testing::HasSubstr("total_num_steps")));
}

}  // namespace
}  // namespace zeroshard::test
