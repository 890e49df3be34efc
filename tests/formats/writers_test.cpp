#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Formats, SavingAgainRemovesFilesThatWouldShadowTheNewOnes, 1) {
  const auto net = make_net();
  save_weights(make_net(), scratch() / "folder");
  save_weights(net, scratch() / "folder", "", {.max_file_bytes = 200});
  const auto loaded = make_net();
  load_weights(loaded, scratch() / "folder");
  EXPECT_TRUE(same(whole(loaded), whole(net)));
}

}  // namespace
}  // namespace zeroshard::test
