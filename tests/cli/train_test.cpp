#include <csignal>

#include <boost/algorithm/string.hpp>

#include "base/json.h"
#include "support/program.h"

namespace zeroshard::test {
namespace {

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

TEST(Cli, SigtermSavesAndExitsCleanly) {
  Running job(split(training() + " --steps 1000000 --out run -n 2"));
  ASSERT_TRUE(eventually([] { return losses("run").size() > 3; }));
  job.signal(SIGTERM);
  const Ended ended = job.wait();
  EXPECT_EQ(ended.code, 0) << ended.output;
  EXPECT_EQ(json::parse(stdout_of("inspect run --json")).at("training").at("steps"),
            losses("run").size());
}

TEST(Cli, CtrlCSavesAndMeanwhileAnotherJobIsRefused) {
  std::signal(SIGINT, SIG_DFL);
  for (const std::string ranks : {"1", "2"}) {
    const std::string command = text(training(), " --out run", ranks, " --steps ");
    Running job(split(text(command, "1000000 -n ", ranks)));
    ASSERT_TRUE(eventually([&] { return losses("run" + ranks).size() > 3; }));
    expect_failure(command + "2", 1, {"another running job", "run" + ranks});
    job.signal(SIGINT);
    EXPECT_EQ(job.wait().code, 128 + SIGINT);
    EXPECT_EQ(
        json::parse(stdout_of(text("inspect run", ranks, " --json"))).at("training").at("steps"),
        losses("run" + ranks).size());
  }
}

TEST(Cli, ABadTokenLosesNoTraining) {
  const std::string command =
      training("tokens.bin") + " --seq-len 4 --val-fraction 0.1 -n 2 --steps 1000 --out ";
  std::string tokens;
  for (int i = 0; i < 1000; ++i) tokens += {static_cast<char>(20 + i % 50), '\0'};
  const auto with_bad_token = [&](size_t index) {
    write("tokens.bin", std::string(tokens).replace(2 * index + 1, 1, "\x01"));
  };
  with_bad_token(950);
  expect_failure(command + "held-out", 1, {"tokens.bin", "token 950"});
  EXPECT_FALSE(fs::exists(scratch() / "held-out"));
  with_bad_token(400);
  expect_failure(command + "run", 1, {"tokens.bin", "token 400", "is saved in run"});
  EXPECT_EQ(json::parse(stdout_of("inspect run --json")).at("training").at("steps"),
            losses("run").size());
}

}  // namespace
}  // namespace zeroshard::test
