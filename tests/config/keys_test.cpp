#include "config/keys.h"

#include <boost/algorithm/string/replace.hpp>

#include "base/json.h"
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
    const size_t begin =
        manual.find(key.harmless.empty() ? "that are ignored" : "that are refused");
    std::istringstream table(manual.substr(begin, manual.find("\n## ", begin) - begin));
    bool is_listed = false;
    for (std::string row; std::getline(table, row);) {
      if (!row.starts_with("| ")) continue;
      const std::string section =
          row.starts_with("| `") ? row.substr(3, row.find('`', 3) - 3) + "." : "";
      is_listed = is_listed || (key.path.starts_with(section) &&
                                row.find(text("`", key.path.substr(section.size()), "`"),
                                         row.find('|', 1)) != std::string::npos);
    }
    EXPECT_TRUE(is_listed) << key.path;
  }
}

TEST(Config, AKeyIsAcceptedWithTheValueThatChangesNothing) {
  const auto nested = [](const std::string& path, const std::string& value) {
    // A section that is off may have any keys.
    const char* on = path.starts_with("expert_parallel.") ? R"(, "enabled": true)" : "";
    return text("{\"", boost::replace_all_copy(path, ".", "\": {\""), "\": ", value, on,
                std::string(1 + std::ranges::count(path, '.'), '}'));
  };
  for (const ForeignKey& key : foreign_keys()) {
    const std::string path(key.path);
    if (key.harmless.empty()) {
      EXPECT_THAT(Config::from_json(nested(path, "true")).settings().ignored,
                  testing::Contains(path));
      continue;
    }
    const json::value harmless = json::parse(key.harmless);
    for (const json::value& value :
         harmless.is_array() ? harmless.get_array() : json::array(1, harmless))
      EXPECT_EQ(error_of([&] { Config::from_json(nested(path, json::serialize(value))); }), "");
    EXPECT_ERROR(Config::from_json(nested(path, "2")), path, "changes results");
  }
  EXPECT_ERROR(Config::from_json(nested("tensor_parallel.partition_config", "1")),
               "changes results");
  EXPECT_THAT(Config::from_json(nested("zero_optimization.allgather_sequential", "true"))
                  .settings()
                  .ignored,
              testing::SizeIs(1));
}

}  // namespace
}  // namespace zeroshard::test
