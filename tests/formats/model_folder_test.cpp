#include <set>

#include "base/remove_tree.h"
#include "support/faults.h"
#include "support/program.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(scratch() / folder))
    names.insert(entry.path().filename());
  return names;
}

TEST(Export, TheTokenizerTravelsAndAnotherModelsFilesAreSetAside) {
  using Names = std::set<std::string>;
  training();
  succeeds("init --model model.json --out start");
  succeeds("consolidate start base");
  write("base/tokenizer.json", "the base's");
  write("base/generation_config.json", "{}");
  succeeds("train --model base --data text.txt --steps 1 --out run");
  write("out/config.json", R"({"model_type": "llama"})");
  for (const char* name :
       {"pytorch_model.bin", "tokenizer.model", "model-00001-of-00002.safetensors", "README.md"})
    write(fs::path("out") / name, "old");
  EXPECT_TRUE(
      has_all(succeeds("consolidate run/step-1 out"), {"another model", "tokenizer.model"}));
  const Names expected{".previous-model-1",      "README.md",         "config.json",
                       "generation_config.json", "model.safetensors", "tokenizer.json"};
  EXPECT_EQ(names_in("out"), expected);
  EXPECT_EQ(names_in("out/.previous-model-1"),
            (Names{"config.json", "model-00001-of-00002.safetensors", "pytorch_model.bin",
                   "tokenizer.model"}));
  EXPECT_EQ(read_file(scratch() / "out/tokenizer.json", 99), "the base's");
  // Other weights of the same model keep the folder's tokenizer.
  succeeds("consolidate start out");
  EXPECT_EQ(names_in("out"), expected);
}

TEST(Export, AdditionalChatTemplatesTravelAndReplaceAnotherModels) {
  const fs::path tools = "additional_chat_templates/tool_use.jinja";
  const fs::path other = "additional_chat_templates/rag.jinja";
  training();
  succeeds("init --model model.json --out start");
  succeeds("consolidate start base");
  write("base" / tools, "the base's");
  write("merged/model.safetensors", "old");
  write("merged/config.json", R"({"model_type": "llama"})");
  write("merged" / tools, "old");
  write("merged" / other, "old");
  succeeds("train --model base --data text.txt --steps 1 --lora 2 --out run");
  succeeds("consolidate run adapters");
  succeeds("consolidate run merged --merge");
  for (const char* folder : {"adapters", "merged"})
    EXPECT_EQ(read_file(scratch() / folder / tools, 99), "the base's");
  EXPECT_FALSE(fs::exists(scratch() / "merged" / other));
  EXPECT_EQ(read_file(scratch() / "merged/.previous-model-1" / other, 99), "old");
}

TEST(Export, NoCommandOverwritesItsInput) {
  training();
  succeeds("init --model model.json --out start");
  succeeds("consolidate start base");
  const std::string before = read_file(scratch() / "base/model.safetensors", 1 << 20);
  fs::create_directory_symlink("base", scratch() / "link");
  for (const char* input : {"base", "base/model.safetensors"}) {
    for (const char* output : {"base", "link/", "./link/model.safetensors"})
      expect_failure(text("consolidate ", input, " ", output, " --dtype bf16"), 1,
                     {"overwrite the input"});
  }
  expect_failure("init --model start --out start --precision bf16", 1, {"overwrite the input"});
  EXPECT_EQ(read_file(scratch() / "base/model.safetensors", 1 << 20), before);
}

RANKS_TEST(Export, AFailedWriteOrSyncLeavesTheOutputCompleteOrAbsent, 1) {
  const auto net = make_net();
  for (const char* name : {"model.safetensors", "model.pt", "folder"}) {
    const fs::path output = scratch() / "exports" / name;
    std::string error = "none yet";
    for (int call = 1; !error.empty(); ++call) {
      fs::create_directories(output.parent_path());
      arm_fault(Fault::kDiskFull, call);
      error = error_of([&] { save_weights(net, output, "{}"); });
      arm_fault(Fault::kDiskFull, 0);
      ASSERT_TRUE(error.empty() || has_all(error, {"No space left"})) << error;
      EXPECT_EQ(names_in("exports").size(), fs::exists(output) ? 1 : 0);
      if (error.empty() || fs::exists(output)) {
        const auto loaded = make_net();
        load_weights(loaded, output);
        EXPECT_TRUE(same(whole(loaded), whole(net)));
      }
      remove_tree(output);
    }
  }
}

}  // namespace
}  // namespace zeroshard::test
