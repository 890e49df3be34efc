#include "comm/conformance.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Comm, GlooConforms, 2, 3, 4) {
  ::setenv("ZEROSHARD_BACKEND", "gloo", 1);
  expect_conformance(world());
  EXPECT_EQ(world().backend_name(), "Gloo");
}

}  // namespace
}  // namespace zeroshard::test
