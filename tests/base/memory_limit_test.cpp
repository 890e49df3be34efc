#include "base/memory_limit.h"

#include "support/common.h"

namespace zeroshard::test {
namespace {

TEST(MemoryLimit, IsTheLowestOfTheOwnGroupAndThoseAboveIt) {
  EXPECT_EQ(cgroup_memory_limit(scratch()), INT64_MAX);
  write("proc/self/cgroup", "0::/slurm/job_7/step_0\n");
  write("sys/fs/cgroup/slurm/job_7/step_0/memory.max", "max\n");
  write("sys/fs/cgroup/slurm/job_7/memory.max", "5000\n");
  write("sys/fs/cgroup/slurm/job_8/memory.max", "10\n");
  write("sys/fs/cgroup/memory.max", "9000\n");
  EXPECT_EQ(cgroup_memory_limit(scratch()), 5000);
  write("proc/self/cgroup", "5:cpu:/other\n4:memory,hugetlb:/box\n0::/\n");
  write("sys/fs/cgroup/memory/box/memory.limit_in_bytes", "700\n");
  write("sys/fs/cgroup/memory/other/memory.limit_in_bytes", "10\n");
  EXPECT_EQ(cgroup_memory_limit(scratch()), 700);
}

}  // namespace
}  // namespace zeroshard::test
