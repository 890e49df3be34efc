#include "checkpoint/manifest.h"

#include "base/json.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

TEST(Formats, AManifestRoundTripsAndRefusesANewerVersion) {
  const Manifest manifest{
      .sequence = 4,
      .user_state = json::object{{"checksum", "mine"}, {"rate", 0.1}},
      .tensors = {{.name = "w", .shape = {2, 3}, .chunk = 3, .share = 3, .aliases = {"v"}}}};
  std::string encoded = manifest.encode();
  EXPECT_EQ(Manifest::parse(encoded, "it").encode(), encoded);
  encoded.replace(encoded.find("\"version\": 1"), 12, "\"version\": 4");
  EXPECT_ERROR(Manifest::parse(encoded, "it"), "version 4", "newer release");
}

}  // namespace
}  // namespace zeroshard::test
