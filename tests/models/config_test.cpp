#include <map>

#include "models/tiny_models.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Models, BadConfigsNameTheKey, 1) {
  EXPECT_ERROR(
      from_config(ModelConfig::from_file(write("config.json", R"({"model_type": "mamba"})"))),
      "config.json", "mamba", "gpt2, llama");
  EXPECT_ERROR(from_config(tiny_gpt2().with(R"({"n_head": 3})")), "n_head", "n_embd");
  EXPECT_ERROR(from_config(tiny_gpt2().with(R"({"n_layer": 1e9})")), "n_layer", "4096");
  EXPECT_ERROR(from_config(tiny_llama().with(R"({"rope_scaling": {"type": "yarn"}})")), "yarn",
               "llama3");
  EXPECT_ERROR(as<LanguageModel>(from_config(tiny_vit())), "Vit", "LanguageModel");
  EXPECT_ERROR(as<LanguageModel>(from_config(tiny_gpt2()))->forward(tokens(17, 0)), "16 positions");
}

RANKS_TEST(Models, PresetsHaveTheirPublishedSizes, 1) {
  const std::map<std::string, int64_t> sizes{
      {"gpt2", 124'439'808},       {"gpt2-large", 774'030'080}, {"llama-1.1b", 1'100'048'384},
      {"llama-1b", 1'235'814'400}, {"llama-8b", 8'030'261'248}, {"llama-405b", 405'853'388'800},
      {"vit-base", 86'389'248}};
  for (const std::string& name : ModelConfig::preset_names()) {
    std::map<int64_t, int64_t> by_id;
    for (const Tensor& parameter : from_config(ModelConfig::preset(name), kSharded)->parameters())
      by_id[info(parameter).value().id] = parameter.numel();
    int64_t total = 0;
    for (const auto& [id, numel] : by_id) total += numel;
    if (sizes.contains(name)) {
      EXPECT_EQ(total, sizes.at(name)) << name;
    }
  }
}

}  // namespace
}  // namespace zeroshard::test
