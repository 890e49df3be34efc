#include "support/program.h"

namespace zeroshard::test {
namespace {

TEST(Cli, MistakesAreExplainedWithTheirExitCode) {
  expect_failure("trian", 2, {"trian", "train"});
  expect_failure(training() + " --out run", 2, {"--steps", "--help"});
  expect_failure(training("absent.txt") + " --steps 1 --out run", 1, {"absent.txt"});
  expect_failure(training() + " --steps 1 --out run --seq-len 33", 1, {"--seq-len", "32"});
  expect_failure("init --model gpt3 --out run", 1, {"gpt3", "gpt2-tiny"});
  expect_failure("train --model gpt2 --data text.txt --steps 1 --out run", 1,
                 {"text.txt", "zeroshard-tokens"});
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

}  // namespace
}  // namespace zeroshard::test
