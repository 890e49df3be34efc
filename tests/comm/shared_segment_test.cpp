#include <fstream>

#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Failure, SharedMemoryHasNoNameThatCouldOutliveTheJob, 3) {
  ::unsetenv("ZEROSHARD_BACKEND");
  ::setenv("ZEROSHARD_DEVICE", "cpu", 1);
  Mesh().any(true);
  std::vector<std::string> mapped;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/dev/shm/zeroshard-") != std::string::npos) mapped.push_back(line);
  }
  // The second segment is for the schedule's exchanges.
  EXPECT_THAT(mapped,
              testing::AllOf(testing::SizeIs(2), testing::Each(testing::EndsWith("(deleted)"))));
}

}  // namespace
}  // namespace zeroshard::test
