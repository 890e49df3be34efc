#include "base/json.h"
#include "support/program.h"

namespace zeroshard::test {
namespace {

TEST(Rehearsal, TheCommandsWriteNothing) {
  EXPECT_TRUE(has_all(succeeds("init --model llama-tiny -n 600 --tp 2 --rehearse 5"),
                      {"Rank 5 of 600", "Building took"}));
  EXPECT_TRUE(has_all(succeeds(training() + " --steps 2 --out run -n 6 --rehearse 4"),
                      {"rehearsal", "Memory peaked"}));
  EXPECT_FALSE(fs::exists(scratch() / "run"));
  expect_failure("init --model llama-tiny -n 2 --rehearse 2", 2, {"--rehearse"});
  const json::value plan = json::parse(stdout_of("plan --model llama-tiny -n 4 --tp 2 --json"));
  const double bytes = 4 * plan.at("parameters").to_number<double>();
  EXPECT_NEAR(plan.at_pointer("/plans/0/weight_bytes").to_number<double>(), bytes / 2, bytes / 100);
}

}  // namespace
}  // namespace zeroshard::test
