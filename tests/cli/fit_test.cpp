#include <fstream>

#include <gmock/gmock.h>

#include "base/json.h"
#include "support/program.h"

namespace zeroshard::test {
namespace {

double peak_of_training(const std::string& flags) {
  fs::remove_all(scratch() / "run");
  succeeds("train --data tokens.bin --val-fraction 0 --steps 2 --out run " + flags);
  std::ifstream in(scratch() / "run/metrics.jsonl");
  std::string last;
  for (std::string line; std::getline(in, line);) last = line;
  return json::parse(last).at("peak_memory_bytes").to_number<double>();
}

/// For each job on this many ranks, the predicted peak over the measured one.
std::vector<double> peak_ratios(int ranks, const std::vector<std::string>& jobs) {
  training();
  write("tokens.bin", std::string(8192, 1));
  write("empty.json",
        R"({"model_type": "gpt2", "vocab_size": 307, "n_embd": 4, "n_layer": 1, "n_head": 1})");
  const std::string common = text("-n ", ranks, " --model ");
  // The prediction leaves out what LibTorch itself takes.
  const double program = peak_of_training(common + "empty.json --batch-size 6 --seq-len 4");
  std::vector<double> ratios;
  for (const std::string& job : jobs) {
    const json::value peak = json::parse(stdout_of(text("plan --json ", common, job))).at("peak");
    const double predicted = peak.at("total_bytes").to_number<double>() + program;
    ratios.push_back(predicted / peak_of_training(common + job));
  }
  return ratios;
}

// The factors of the prediction were fitted to jobs of other shapes.
TEST(Cli, PlanPredictsThePeakOfUnseenJobs) {
  write("wide.json", R"({"model_type": "llama", "vocab_size": 3001, "hidden_size": 384,
      "intermediate_size": 640, "num_hidden_layers": 3, "num_attention_heads": 6,
      "num_key_value_heads": 1, "tie_word_embeddings": true})");
  write("deep.json", R"({"model_type": "gpt2", "vocab_size": 307, "n_embd": 160, "n_layer": 13,
      "n_head": 5, "attn_pdrop": 0})");
  const std::vector<double> ratios =
      peak_ratios(3, {"wide.json --batch-size 9 --seq-len 200",
                      "wide.json --batch-size 6 --seq-len 72 --micro-batch-size 1",
                      "deep.json --stage 2 --batch-size 6 --seq-len 96 --activation-checkpointing",
                      "deep.json --batch-size 9 --seq-len 80 --lora 4 --quantize int8"});
  // With more, `train` would refuse a job that fits.
  EXPECT_THAT(ratios, testing::Each(testing::Lt(1.1)));
  // On the CPU, the holes in malloc's heap can add more than a tenth.
  if (simulated()) {
    EXPECT_THAT(ratios, testing::Each(testing::Gt(0.9)));
  }
}

const std::string kLongSequenceFlags = " --tiled-loss --tiled-mlp --offload-activations ";

TEST(Cli, PlanPredictsLongSequencesAtOneLengthAndAtTenTimesThat) {
  write("long.json", R"({"model_type": "llama", "vocab_size": 1002, "hidden_size": 32,
      "intermediate_size": 112, "num_hidden_layers": 4, "num_attention_heads": 4,
      "num_key_value_heads": 1, "max_position_embeddings": 8192})");
  const std::string job = "long.json --batch-size 1 --sp 2" + kLongSequenceFlags + "--seq-len ";
  const std::vector<double> ratios = peak_ratios(2, {job + "301", job + "3010"});
  EXPECT_THAT(ratios, testing::Each(testing::Lt(1.1)));
  if (simulated()) {
    EXPECT_THAT(ratios, testing::Each(testing::Gt(0.9)));
  }
}

TEST(Cli, PlanGivesTheLongestSequenceThatFits) {
  const std::string command =
      "plan --model llama-8b --precision bf16 --device cuda --batch-size 1 --json" +
      kLongSequenceFlags;
  for (const auto& [flags, goal] :
       {std::pair{"-n 1 --offload optimizer", 600'000}, {"-n 8 --sp 8", 4'000'000}}) {
    const auto longest = json::parse(stdout_of(command + flags + " --memory 80GB"))
                             .at("longest")
                             .at("tokens")
                             .as_int64();
    EXPECT_GE(longest, goal);
    const auto peak_at = [&](int64_t length) {
      return json::parse(stdout_of(text(command, flags, " --seq-len ", length)))
          .at("peak")
          .at("total_bytes")
          .as_int64();
    };
    EXPECT_LE(peak_at(longest), 80e9);
    EXPECT_GT(peak_at(longest + 1024), 80e9);
  }
  expect_failure(command + "-n 64 --sp 64", 1, {"--sp", "only 32 attention heads"});
  expect_failure(command + "-n 3 --sp 2", 2, {"--sp is 2", "-n"});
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

TEST(Cli, PlanCountsWhatGenerationKeeps) {
  const auto kept = [](const std::string& flags) {
    return json::parse(
               stdout_of("plan --model llama-8b -n 8 --precision bf16 --device cuda --json " +
                         flags))
        .at("generation_bytes")
        .as_int64();
  };
  EXPECT_NEAR(kept("--stage 3"), 2 * 8.03e9, 1e7);
  EXPECT_EQ(kept("--memory 40GiB"), int64_t{10} << 30);
  EXPECT_EQ(kept("--stage 2"), 0);
  write("budget.json", R"({"zeroshard": {"generation_bytes": 1e9}})");
  EXPECT_EQ(kept("--config budget.json"), 1'000'000'000);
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
