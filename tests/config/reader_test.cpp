#include <random>

#include "config/settings.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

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
  EXPECT_EQ(std::tie(messy.clipping, messy.bf16, messy.stage, messy.communication.bucket_elements),
            std::tie(clean.clipping, clean.bf16, clean.stage, clean.communication.bucket_elements));
  EXPECT_EQ(messy.communication.bucket_elements, 500'000'000);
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
