#include "formats/pickle.h"

#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Formats, APickleExecutesNothingAndHasLimits, 1) {
  const std::string marker = scratch() / "ran";
  const std::string command = "touch '" + marker + "'";
  const std::string bytes = text(
      "\x80\x02"
      "cos\nsystem\nU",
      static_cast<char>(command.size()), command, "\x85R.");
  EXPECT_EQ(Pickle(bytes, "it").root().text, "os.system");
  EXPECT_FALSE(fs::exists(marker));
  EXPECT_ERROR(Pickle(std::string(Pickle::kMostNodes + 1, 'N'), "it"), "limit");
  // Neither parsing nor freeing a deeply nested pickle may overflow the stack.
  EXPECT_EQ(Pickle("N" + std::string(1'000'000, '\x85') + ".", "it").root().items.size(), 1);
}

}  // namespace
}  // namespace zeroshard::test
