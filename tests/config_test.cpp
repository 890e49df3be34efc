#include <random>

#include <boost/algorithm/string.hpp>

#include "config/keys.h"
#include "config/plan.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

Settings resolved(const std::string& json, const AutoValues& given = {}, int ranks = 4) {
  return resolve(Config::from_json(json).settings(), given, ranks);
}

TEST(Config, AFileAsPeopleSaveItEqualsACleanOne) {
  const Settings clean = Config::from_json(R"({"gradient_clipping": 0.5, "bf16": {"enabled": true},
      "zero_optimization": {"stage": 3, "reduce_bucket_size": 500000000}})")
                             .settings();
  const Settings messy =
      Config::from_file(
          write("ds config.json",
                "\xEF\xBB\xBF// saved on Windows\r\n{ # why not\r\n  Gradient_Clipping: '0.5', /* "
                "a \"quote\" */ \"_comment\": \"#1\",\r\n"
                "  \"BFloat16\": {\"enabled\": True,},\r\n  \"zero_optimization\": {\"stage\": "
                "\"3\", \"reduce_bucket_size\": 5e8},\r\n}\r\n"))
          .settings();
  EXPECT_EQ(std::tie(messy.clipping, messy.bf16, messy.stage, messy.bucket_elements),
            std::tie(clean.clipping, clean.bf16, clean.stage, clean.bucket_elements));
  EXPECT_EQ(messy.bucket_elements, 500'000'000);
}

TEST(Config, AmbiguousOrBrokenFilesNameTheCause) {
  EXPECT_ERROR(Config::from_file(scratch() / "absent.json"), "absent.json", "No such file");
  EXPECT_ERROR(Config::from_file(scratch()), "not a regular file");
  EXPECT_ERROR(Config::from_file(write("wide.json", std::string("\xFF\xFE{\0}\0", 6))), "wide.json",
               "UTF-16");
  EXPECT_ERROR(Config::from_file(write("comma.json", "{\n\"a\": 1\n\"b\": 2}")), "comma.json",
               "line 3");
  EXPECT_ERROR(Config::from_json(R"({"fp16": {}, "fp16": {}})"), "fp16", "twice");
  EXPECT_ERROR(Config::from_json(R"({"bf16": {"enabled": true}, "BF16": {"enabled": false}})"),
               "bf16.enabled", "twice");
  EXPECT_ERROR(Config::from_json(R"({"bf16": {"enabled": true}, "fp16": {"enabled": true}})"),
               "both");
  EXPECT_ERROR(Config::from_json(R"({"zero_optimization": {"stage": 2.5}})"),
               "zero_optimization.stage", "whole number");
  EXPECT_ERROR(Config::from_json(R"({"zero_optimization": {"stage": 4}})"), "from 0 to 3");
  EXPECT_ERROR(Config::from_json(R"({"zero_optimization": true})"), "section");
  EXPECT_ERROR(Config::from_json("{\"a\": " + std::string(100000, '[')), "limit of 64");
}

TEST(Config, WrongKeysGetTheirFullPathAndAHint) {
  EXPECT_ERROR(Config::from_json(R"({"zero_optimisation": {"stage": 3}})"),
               "zero_optimisation.stage", "\"zero_optimization.stage\"?");
  EXPECT_ERROR(Config::from_json(R"({"fp16": {"enable": true}})"), "fp16.enable\"",
               "\"fp16.enabled\"?");
  EXPECT_ERROR(Config::from_json(R"({"stage": 3})"), "\"zero_optimization.stage\"?");
  EXPECT_ERROR(Config::from_json(R"({"zero_optimization": {"gradient_clipping": 1}})"),
               "zero_optimization.gradient_clipping", "\"gradient_clipping\"?");
  EXPECT_ERROR(Config::from_json(R"({"zero_optimization": {"zero_quantized_weights": true}})"),
               "zero_optimization.zero_quantized_weights", "changes results");
  EXPECT_ERROR(Config::from_json(R"({"amp": {"enabled": true}})"), "amp", "changes results");
  EXPECT_ERROR(Config::from_json(R"({"optimizer": {"type": "Lamb"}})"), "optimizer.type", "AdamW");
  EXPECT_ERROR(Config::from_json(R"({"zero_optimization": {"offload_param": {"device": "nvme"}}})"),
               "offload_param.device", "cpu");
  EXPECT_THAT(
      Config::from_json(R"({"amp": {"enabled": false}, "dump_state": true})").settings().ignored,
      testing::ElementsAre("dump_state"));
}

TEST(Config, TheManualListsEveryKeyThatIsIgnoredOrRefused) {
  const std::string manual = read_file(fixture("configuration.md"), 1 << 20);
  for (const ForeignKey& key : foreign_keys()) {
    EXPECT_TRUE(has_all(manual, {text(key.path.substr(key.path.rfind('.') + 1), "`")})) << key.path;
  }
}

TEST(Config, AnyTwoBatchSizesGiveTheThird) {
  const std::array<std::string, 3> keys{R"("train_batch_size": 24,)",
                                        R"("train_micro_batch_size_per_gpu": 2,)",
                                        R"("gradient_accumulation_steps": 3,)"};
  for (size_t left_out = 0; left_out < 3; ++left_out) {
    const std::string others = keys.at((left_out + 1) % 3) + keys.at((left_out + 2) % 3);
    for (const std::string& third :
         {std::string(), keys.at(left_out).substr(0, keys.at(left_out).find(':')) + ": \"auto\""}) {
      const Settings s = resolved(text("{", others, third, "}"));
      EXPECT_EQ(std::tuple(s.batch, s.micro_batch, s.accumulation), std::tuple(24, 2, 3));
    }
  }
  EXPECT_EQ(resolved("{" + keys[0] + "}").micro_batch, 6);
  EXPECT_EQ(resolved("{" + keys[1] + "}").batch, 8);
  EXPECT_ERROR(resolved("{" + keys[2] + "}"), "train_micro_batch_size_per_gpu");
  EXPECT_ERROR(resolved("{" + keys[0] + keys[1] + keys[2] + "}", {}, 5), "(24)", "(2)", "(3)",
               "(5)");
  EXPECT_ERROR(resolved("{" + keys[0] + "}", {}, 48), "(24)", "(48)");
  EXPECT_ERROR(resolved("{" + keys[0] + "}", {.batch_size = 12}), "train_batch_size", "24", "12");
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
    EXPECT_EQ(std::ranges::count(notices, '\n'), rank() == 0 ? 1 : 0) << notices;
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

TEST(Config, DamagedTextIsAcceptedOrOurError) {
  const std::string original = read_file(fixture("zero3_auto.json"), 1 << 20);
  const std::string_view marks = "{}[]:,\"'/*#\\ \n0e-a\xff";
  std::mt19937 random(3);
  int refused = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string damaged = original;
    for (int i = 0; i <= trial % 3; ++i)
      damaged[random() % damaged.size()] = marks[random() % marks.size()];
    try {
      Config::from_json(damaged);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace zeroshard::test
