#include <boost/algorithm/string/replace.hpp>

#include "base/remove_tree.h"
#include "support/program.h"

namespace zeroshard::test {
namespace {

TEST(Cli, ResumingRefusesAnotherModelOrOtherDataAndExplainsWhichCheckpointItTakes) {
  const std::string command = training() + " --out run --resume --save-every 2 --steps ";
  succeeds(command + "6");
  const auto with_edited = [&](const char* file, const char* from, const char* to,
                               const std::function<void()>& then) {
    const std::string original = read_file(scratch() / file, 1 << 20);
    write(file, boost::replace_all_copy(original, from, to));
    then();
    write(file, original);
  };
  with_edited("model.json", R"("n_head": 3)", R"("n_head": 4)",
              [&] { expect_failure(command + "7", 1, {"\"n_head\" is 3 there and 4"}); });
  with_edited("text.txt", "line", "LINE", [&] { expect_failure(command + "7", 1, {"same data"}); });
  remove_tree(scratch() / "run/step-6");
  EXPECT_TRUE(has_all(succeeds(command + "4"), {"step-6, which is gone", "Resuming after step 4"}));
  write("run/latest", "step-2\r\n");
  with_edited("model.json", R"("attn_pdrop": 0)", R"("attn_pdrop": 0.1)", [&] {
    EXPECT_TRUE(
        has_all(succeeds(command + "3"), {"newest checkpoint", "step-4", "Resuming after step 2"}));
  });
}

TEST(Cli, APresetSaysThatItsWeightsAreRandom) {
  EXPECT_TRUE(
      has_all(succeeds("generate --model gpt2-tiny --max-new-tokens 1"), {"preset", "random"}));
}

}  // namespace
}  // namespace zeroshard::test
