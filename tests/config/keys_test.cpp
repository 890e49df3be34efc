#include "config/keys.h"

#include "config/settings.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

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

}  // namespace
}  // namespace zeroshard::test
