#include "support/program.h"

namespace zeroshard::test {
namespace {

TEST(Cli, FlagsTrainAsTheirConfigKeysDo) {
  const std::string command = training() + " -n 2 --steps 5 --warmup-steps 2";
  write("config.json", R"({"Zero_Optimization": {"stage": 2}, "gradient_clipping": 0.5,
      "optimizer": {"type": "AdamW8bit", "params": {"weight_decay": 3}},
      "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_type": "linear", "warmup_max_lr": "auto"}}})");
  succeeds(command + " --config config.json --out file");
  succeeds(command +
           " --stage 2 --clip 0.5 --optimizer adamw8bit --weight-decay 3 --schedule linear "
           "--offload optimizer --nvme-path swap --out flags");
  EXPECT_EQ(losses("flags"), losses("file"));
  expect_failure(command + " --config config.json --stage 3 --out x", 1,
                 {"config.json", "zero_optimization.stage", "--stage"});
  expect_failure(command + " --stage 2 --offload all --out x", 2, {"only stage 3"});
  expect_failure(command + " --quantize nf4 --out x", 2, {"--lora"});
  expect_failure(command + " --memory 24 --out x", 2, {"unit"});
}

TEST(Cli, AdaptersAreTrainedResumedAndMerged) {
  std::string command = training();
  succeeds("init --model model.json --out start");
  succeeds("consolidate start base");
  command.replace(command.find("model.json"), 10, "base");
  command += " --lora 4 --lora-targets c_attn,c_fc --quantize int8 --nvme-path swap --resume";
  succeeds(command + " --steps 4 --out whole");
  succeeds(command + " --steps 2 --out run -n 2");
  succeeds(command + " --steps 4 --out run -n 3");
  EXPECT_THAT(losses("run"), testing::Pointwise(testing::DoubleNear(1e-4), losses("whole")));
  EXPECT_TRUE(has_all(succeeds("inspect run"), {"version 3", "2 layers have LoRA", "/base"}));
  succeeds("consolidate run adapters");
  fs::rename(scratch() / "base", scratch() / "moved");
  expect_failure("consolidate run merged --merge", 1, {"/base", "--base"});
  succeeds("consolidate run merged --merge --base moved");
  const std::string sample =
      "generate --prompt line --prompt of --temperature 0 --max-new-tokens 5 --model ";
  EXPECT_EQ(stdout_of(sample + "merged"), stdout_of(sample + "moved --adapter adapters"));
}

}  // namespace
}  // namespace zeroshard::test
