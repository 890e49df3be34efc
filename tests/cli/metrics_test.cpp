#include "base/json.h"
#include "support/program.h"

namespace zeroshard::test {
namespace {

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

}  // namespace
}  // namespace zeroshard::test
