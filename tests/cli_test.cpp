#include <sys/resource.h>

#include <csignal>

#include <boost/algorithm/string.hpp>

#include <zeroshard/models.h>

#include "base/json.h"
#include "support/program.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

bool is_alive(const std::string& id_file) {
  std::error_code error;
  return fs::exists(text("/proc/", std::stoi(read_file(scratch() / id_file, 99)), "/cwd"), error);
}

TEST(Cli, InitGivesTheSameFileAtAnyWorldSize) {
  for (const int ranks : {1, 3}) {
    EXPECT_TRUE(
        has_all(succeeds(text("init --model gpt2-tiny --seed 5 -n ", ranks, " --out ", ranks)),
                {text("Rank ", ranks - 1, " of ", ranks)}));
    succeeds(text("consolidate ", ranks, " ", ranks, ".safetensors"));
  }
  EXPECT_TRUE(read_file(scratch() / "1.safetensors", 1 << 30) ==
              read_file(scratch() / "3.safetensors", 1 << 30));
  EXPECT_TRUE(has_all(succeeds("inspect 3"),
                      {"world size 3", "transformer.h.1.mlp.c_fc.weight", "All checksums match"}));
  EXPECT_EQ(json::parse(stdout_of("inspect 3 --json")).at("world_size"), 3);
}

TEST(Cli, TrainingLearnsAlikeAtAnyWorldSizeAndResumes) {
  EXPECT_TRUE(has_all(succeeds(training() + " --steps 80 --out one"), {"Validation loss"}));
  succeeds(training() + " --steps 30 --out many -n 3 --save-every 10 --keep-last 2 --async-save");
  expect_failure(training() + " --steps 80 --out many", 1, {"--resume"});
  expect_failure(training() + " --steps 80 --out many --resume --seed 1", 1, {"seed"});
  succeeds(training() +
           " --steps 80 --out many -n 2 --resume --micro-batch-size 1 --activation-checkpointing");
  EXPECT_THAT(losses("many"), testing::Pointwise(testing::DoubleNear(2e-3), losses("one")));
  ASSERT_EQ(losses("many").size(), 80);
  EXPECT_LT(losses("many").back(), 1);
  succeeds("consolidate many folder");
  const std::string sample =
      stdout_of("generate --model folder --prompt lin --temperature 0 --max-new-tokens 50");
  EXPECT_TRUE(has_all(sample, {"line "}));
  EXPECT_EQ(
      stdout_of("generate --model many -n 2 --prompt lin --temperature 0 --max-new-tokens 50"),
      sample);
  write("ds.json", R"({"train_batch_size": "auto", "zero_optimization": {"stage": 3,
      "mics_shard_size": 1, "offload_param": {"device": "cpu"}}})");
  EXPECT_EQ(stdout_of("generate --model many -n 2 --config ds.json --prompt lin --temperature 0 "
                      "--max-new-tokens 50"),
            sample);
  EXPECT_EQ(stdout_of("generate --model folder --ids 108,105 --temperature 0 --max-new-tokens 2"),
            "108 105 110 101\n");
}

TEST(Cli, EveryFormOfTheSameTokensGivesTheSameLosses) {
  succeeds(training() + " --steps 2 --out clean");
  const std::string lines = read_file(scratch() / "text.txt", 1 << 20);
  std::string wide;
  for (const char c : lines) wide += {c, '\0'};
  std::string header =
      text("{'descr': '<u2', 'fortran_order': False, 'shape': (", lines.size(), ",), }");
  header.resize(117, ' ');
  write("windows.txt", "\xEF\xBB\xBF" + boost::replace_all_copy(lines, "\n", "\r\n"));
  write("tokens.bin", wide);
  write("tokens.npy", std::string("\x93NUMPY\x01\x00\x76\x00", 10) + header + "\n" + wide);
  for (const std::string name : {"windows.txt", "tokens.bin", "tokens.npy"}) {
    succeeds(text(training(name), " --steps 2 --out from-", name));
    EXPECT_EQ(losses("from-" + name), losses("clean")) << name;
  }
}

TEST(Cli, ConfigsAsPeopleSaveThemGiveTheSameLosses) {
  const std::string command = training() + " --steps 3 --config ds.json --out ";
  write("ds.json", R"({"gradient_clipping": 0.05, "zero_optimization": {"stage": 2}})");
  succeeds(command + "clean");
  write("ds.json",
        "\xEF\xBB\xBF{ // café\r\n \"Gradient_Clipping\": 5e-2,\r\n zero_optimization: {stage: "
        "2,},}\r\n");
  write("model.json",
        "\xEF\xBB\xBF/* Mine */\r\n" +
            boost::replace_all_copy(read_file(scratch() / "model.json", 999), "\n", "\r\n"));
  succeeds(command + "résumé");
  EXPECT_EQ(losses("résumé"), losses("clean"));
  EXPECT_EQ(losses("clean").size(), 3);
}

TEST(Cli, MetricsHaveMemoryAndTheWallClockBreakdown) {
  write("ds.json", R"({"wall_clock_breakdown": true, "zero_optimization": {"stage": 3}})");
  EXPECT_TRUE(has_all(succeeds(training() + " --steps 1 --config ds.json --out run -n 2"),
                      {"waiting for gathers", "Training 100%"}));
  const json::value entry = json::parse(read_file(scratch() / "run/metrics.jsonl", 9999));
  for (const char* part : {"compute", "gather", "reduce", "update"}) {
    EXPECT_GT(entry.at(text(part, "_seconds")).as_double(), 0) << part;
  }
  EXPECT_GT(entry.at("peak_memory_bytes").as_int64(), 0);
  EXPECT_GT(entry.at("tokens_per_second").as_double(), 0);
}

TEST(Cli, MistakesAreExplainedWithTheirExitCode) {
  expect_failure("trian", 2, {"trian", "train"});
  expect_failure(training() + " --out run", 2, {"--steps", "--help"});
  expect_failure(training("absent.txt") + " --steps 1 --out run", 1, {"absent.txt"});
  expect_failure(training() + " --steps 1 --out run --seq-len 33", 1, {"--seq-len", "32"});
  expect_failure("init --model gpt3 --out run", 1, {"gpt3", "gpt2-tiny"});
  expect_failure("train --model gpt2 --data text.txt --steps 1 --out run", 1,
                 {"text.txt", "tools/tokens.py"});
  write("large.bin", std::string(1000, '\x01'));
  expect_failure(training("large.bin") + " --steps 1 --out run", 1, {"large.bin", "257", "256"});
  expect_failure(training() + " --steps 1 --out run -n 4", 1, {"multiple of 4", "--batch-size"});
  expect_failure("launch -n 2 ./absent", 1, {"absent"});
  expect_failure(training() + " --steps 1 --out run -n 3 --tp 2", 2, {"--tp is 2", "3"});
  expect_failure(training() + " --steps 1 --out run -n 2 --tp 2", 1, {"n_head", "--tp"});
  EXPECT_THAT(stdout_of("--version"),
              testing::MatchesRegex("zeroshard [0-9]+\\.[0-9]+\\.[0-9]+\n"));
  for (const char* command :
       {"launch", "init", "train", "generate", "plan", "consolidate", "inspect"}) {
    EXPECT_TRUE(
        has_all(succeeds(text(command, " --help")), {text("Example: zeroshard ", command)}));
  }
}

TEST(Cli, SigtermSavesAndExitsCleanly) {
  Running job(split(training() + " --steps 1000000 --out run -n 2"));
  ASSERT_TRUE(eventually([] { return losses("run").size() > 3; }));
  job.signal(SIGTERM);
  const Ended ended = job.wait();
  EXPECT_EQ(ended.code, 0) << ended.output;
  EXPECT_EQ(json::parse(stdout_of("inspect run --json")).at("training").at("steps"),
            losses("run").size());
}

TEST(Cli, LaunchLabelsOutputAndPassesArgumentsAsTheyAre) {
  const Ended ended =
      Running({"launch", "-n", "2", "sh", "-c",
               R"(echo "$RANK/$WORLD_SIZE $MASTER_ADDR $1"; printf half >&2)", "sh", "-n $(x); y"})
          .wait();
  EXPECT_EQ(ended.code, 0);
  EXPECT_TRUE(has_all(ended.output, {"[rank 0] 0/2 127.0.0.1 -n $(x); y\n",
                                     "[rank 1] 1/2 127.0.0.1 -n $(x); y\n", "[rank 1] half\n"}));
}

TEST(Cli, LaunchListensOnLoopbackOnly) {
  const char* listeners =
      R"(grep -h ":$(printf %04X "$MASTER_PORT") [0:]* 0A " /proc/net/tcp* | awk '{print $2}')";
  EXPECT_THAT(Running({"launch", "-n", "1", "sh", "-c", listeners}).wait().output,
              testing::MatchesRegex("(.rank 0. )?0100007F:[0-9A-F]+\n"));
}

TEST(Cli, LaunchOutlivesAHangupUnderNohup) {
  const auto usual = std::signal(SIGHUP, SIG_IGN);
  Running job({"launch", "-n", "1", "sh", "-c", "sleep 0.5; kill -HUP $PPID; sleep 0.5"});
  std::signal(SIGHUP, usual);
  EXPECT_EQ(job.wait().code, 0);
}

TEST(Cli, LaunchEndsEveryRankWhenOneFailsOrOnCtrlC) {
  for (const bool interrupts : {false, true}) {
    fs::remove(scratch() / "0");
    const std::string rank1 = interrupts ? "wait" : "while [ ! -s 0 ]; do sleep 0.1; done; exit 7";
    Running job({"launch", "-n", "2", "sh", "-c",
                 "trap '' TERM INT; sleep 999 & echo $! > $RANK; if [ $RANK = 1 ]; then " + rank1 +
                     "; fi; wait"});
    ASSERT_TRUE(eventually(
        [] { return fs::exists(scratch() / "0") && fs::file_size(scratch() / "0") > 0; }));
    if (interrupts) job.signal(SIGINT);
    const Ended ended = job.wait();
    EXPECT_EQ(ended.code, interrupts ? 128 + SIGINT : 7);
    EXPECT_EQ(has_all(ended.output, {"rank 1 exited with code 7"}), !interrupts);
    EXPECT_TRUE(eventually([] { return !is_alive("0") && !is_alive("1"); }));
  }
}

TEST(Cli, PlanningLlama405BAllocatesNoWeights) {
  const auto peak_mib_after = [](const std::string& line) {
    succeeds(line);
    rusage usage{};
    ::getrusage(RUSAGE_CHILDREN, &usage);
    return usage.ru_maxrss / 1024;
  };
  // In a process of its own, whose children are these two alone.
  on_ranks(1, [&] {
    const int64_t start_up = peak_mib_after("plan --model llama-tiny");
    EXPECT_LE(peak_mib_after("plan --model llama-405b -n 512"), start_up + 100);
  });
}

TEST(Cli, PlanIsWithinFivePercentOfMeasuredModelState) {
  const json::value plan = json::parse(stdout_of("plan --model llama-tiny -n 3 --json"));
  on_ranks(3, [&] {
    for (const json::value& row : plan.at("plans").as_array()) {
      const std::string offload =
          text(row.at("offload") == "none" ? "" : R"("offload_optimizer": {"device": "cpu"},)",
               row.at("offload") == "parameters" ? R"("offload_param": {"device": "cpu"},)" : "");
      const Config config = config_of(
          row.at("stage").to_number<int>(),
          text(R"("train_batch_size": 6, "gradient_accumulation_steps": 2, "bf16": {"enabled": )",
               row.at("precision") != "fp32", "},"),
          offload);
      const auto model = models::as<models::LanguageModel>(
          models::from_config(models::ModelConfig::preset("llama-tiny"), {config}));
      Engine engine(model, config);
      const Tensor tokens = torch::arange(4).view({1, 4});
      for (int micro = 0; micro < 4; ++micro) {
        engine.backward(model->loss(tokens, tokens));
        if (micro < 2) engine.step();
      }
      const EngineStats stats = engine.stats();
      const int64_t total = stats.weight_bytes + stats.gradient_bytes + stats.optimizer_bytes;
      EXPECT_NEAR(row.at("host_bytes").as_int64(), stats.offloaded_bytes,
                  0.05 * stats.offloaded_bytes)
          << row;
      EXPECT_NEAR(row.at("device_bytes").as_int64(), total - stats.offloaded_bytes,
                  0.05 * (total - stats.offloaded_bytes))
          << row;
    }
  });
}

}  // namespace
}  // namespace zeroshard::test
