#include "base/json.h"
#include "support/program.h"

namespace zeroshard::test {
namespace {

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

TEST(Cli, InitStreamsAModelThatIsNeverInMemory) {
  on_ranks(1, [&] {
    const int64_t start_up = peak_mib_after("init --model gpt2-tiny --out tiny");
    // The model takes 475 MiB, and its embedding alone 147 MiB.
    EXPECT_LE(peak_mib_after("init --model gpt2 --out random"), start_up + 100);
    EXPECT_LE(peak_mib_after("init --model random --out loaded"), start_up + 100);
  });
}

}  // namespace
}  // namespace zeroshard::test
