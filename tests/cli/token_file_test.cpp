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
  std::string wider;
  for (const char c : lines) wider += {c, '\0', '\0', '\0'};
  const auto llm_c = [&](int32_t magic) {
    const std::array<int32_t, 256> words{magic, 1, static_cast<int32_t>(lines.size())};
    return std::string(reinterpret_cast<const char*>(words.data()), sizeof words);
  };
  write("llm16.bin", llm_c(20240520) + wide);
  write("llm32.bin", llm_c(20240801) + wider);
  for (const auto& [bytes, cause] : {std::pair(wider, "32 or 64 bits"),
                                     {llm_c(20240801) + wide, "truncated"},
                                     {"PK\x03\x04" + wide, "zip"}}) {
    write("bad.bin", bytes);
    expect_failure(training("bad.bin") + " --steps 2 --out bad", 1, {"bad.bin", cause});
  }
  for (const std::string name :
       {"windows.txt", "tokens.bin", "tokens.npy", "llm16.bin", "llm32.bin"}) {
    succeeds(text(training(name), " --steps 2 --out from-", name));
    EXPECT_EQ(losses("from-" + name), losses("clean")) << name;
  }
}

}  // namespace
}  // namespace zeroshard::test
