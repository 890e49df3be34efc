#include "kernels/checksum.h"

#include <random>

#include "base/hash.h"
#include "checkpoint/manifest.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

TEST(Formats, ChecksumsDoNotDependOnTheInstructionSet) {
  std::mt19937 random(3);
  std::string bytes(Manifest::kBlockBytes + 64, '\0');
  std::ranges::generate(bytes, random);
  for (int trial = 0; trial < 200; ++trial) {
    const auto part = std::string_view(bytes).substr(random() % 64, random() % (2U << trial % 20));
    EXPECT_EQ(checksum_block(part), hash_bytes(part)) << part.size() << " bytes";
  }
}

}  // namespace
}  // namespace zeroshard::test
