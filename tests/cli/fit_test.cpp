#include <fstream>

#include "base/json.h"
#include "support/program.h"

namespace zeroshard::test {
namespace {

TEST(Cli, PlanPredictsThePeakWithinTenPercent) {
  training();
  write("llama.json",
        R"({"model_type": "llama", "vocab_size": 512, "hidden_size": 256, "intermediate_size": 704,
      "num_hidden_layers": 6, "num_attention_heads": 4, "num_key_value_heads": 2})");
  write(
      "gpt2.json",
      R"({"model_type": "gpt2", "vocab_size": 512, "n_embd": 256, "n_layer": 6, "n_head": 4, "attn_pdrop": 0})");
  int run = 0;
  for (const std::string flags :
       {"llama.json --batch-size 4", "llama.json -n 2 --batch-size 8 --activation-checkpointing",
        "gpt2.json -n 2 --stage 1 --batch-size 8 --micro-batch-size 2",
        "llama.json -n 2 --batch-size 4 --lora 8 --quantize nf4"}) {
    const std::string common = " --seq-len 128 --model " + flags;
    const auto predicted = json::parse(stdout_of("plan --json" + common))
                               .at("peak")
                               .at("total_bytes")
                               .to_number<double>();
    succeeds(text("train --data text.txt --val-fraction 0 --steps 2 --out ", ++run, common));
    std::ifstream in(scratch() / text(run) / "metrics.jsonl");
    std::string last;
    for (std::string line; std::getline(in, line);) last = line;
    EXPECT_NEAR(predicted / json::parse(last).at("peak_memory_bytes").to_number<double>(), 1, 0.1)
        << flags;
  }
}

TEST(Cli, PlanNamesTheFastestSettingThatFits) {
  const std::string command =
      "plan --model llama-8b -n 8 --precision bf16 --device cuda --batch-size 32 --json --memory ";
  std::vector<std::string> chosen;
  for (const int gibibytes : {200, 30, 10}) {
    const json::value fastest =
        json::parse(stdout_of(text(command, gibibytes, "GiB"))).at("fastest");
    EXPECT_LE(fastest.at("peak").at("total_bytes").as_int64(), int64_t{gibibytes} << 30);
    chosen.emplace_back(fastest.at("flags").as_string());
    // The printed config gives the same prediction as the flags.
    write("chosen.json", json::serialize(fastest.at("config")));
    const char* recomputing =
        fastest.at("activation_checkpointing").as_bool() ? " --activation-checkpointing" : "";
    EXPECT_EQ(
        json::parse(
            stdout_of(text("plan --model llama-8b -n 8 --device cuda --json --config chosen.json",
                           recomputing)))
            .at("peak"),
        fastest.at("peak"));
  }
  EXPECT_EQ(chosen[0], "--stage 1 --batch-size 32 --micro-batch-size 4");
  EXPECT_TRUE(has_all(chosen[1], {"--stage 3"}));
  EXPECT_TRUE(has_all(chosen[2], {"--offload"}));
  expect_failure(command + "1GiB", 1, {"No stage or offload fits", "--lora"});
}

TEST(Cli, TrainRefusesWhatCannotFitBeforeItAllocates) {
  training();
  write("tokens.bin", std::string(4096, 1));
  const std::string command = "train --data tokens.bin --steps 1 --seq-len 16 --out run --model ";
  expect_failure(command + "llama-405b --memory 100GiB", 1,
                 {"would need", "model state", "--nvme-path"});
  if (!simulated()) expect_failure(command + "llama-405b", 1, {"would need", "--memory"});
  expect_failure(command + "llama-405b --memory 100GiB --offload all", 1,
                 {"would need", "--nvme-path"});
}

}  // namespace
}  // namespace zeroshard::test
