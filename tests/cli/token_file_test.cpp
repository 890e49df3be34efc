#include <boost/algorithm/string.hpp>

#include "support/program.h"

namespace zeroshard::test {
namespace {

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

}  // namespace
}  // namespace zeroshard::test
