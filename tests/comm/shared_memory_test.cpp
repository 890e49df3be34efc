#include <sys/prctl.h>
#include <sys/resource.h>

#include <csignal>
#include <thread>

#include "comm/conformance.h"
#include "support/common.h"
#include "support/faults.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Comm, TooLittleSharedMemoryFallsBackToGloo, 3) {
  ::unsetenv("ZEROSHARD_BACKEND");
  ::setenv("ZEROSHARD_DEVICE", "cpu", 1);
  const rlimit limit{1 << 20, 1 << 20};
  ::setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, SIG_IGN);
  EXPECT_EQ(Mesh().mean(torch::tensor(rank())).item<double>(), 1);
  EXPECT_EQ(world().backend_name(), "Gloo");
}

RANKS_TEST(Comm, ARankThatWaitsLeavesItsCoreToOthers, 3) {
  Mesh().any(true);
  const std::clock_t before = std::clock();
  if (rank() == 0) std::this_thread::sleep_for(std::chrono::seconds(2));
  Mesh().any(true);
  // std::clock measures processor time. A rank that spun while waiting would use the full two
  // seconds.
  if (device().is_cpu()) {
    EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 4);
  }
}

TEST(Comm, LargeTensorsAreReadInPlaceIfEveryRankMayDoThat) {
  for (const bool forbidden : {false, true}) {
    on_ranks(3, [&] {
      ::unsetenv("ZEROSHARD_BACKEND");
      ::setenv("ZEROSHARD_DEVICE", "cpu", 1);
      // Under Yama, a process can be read only by the descendants of a process that it names.
      ::prctl(PR_SET_PTRACER, ::getppid());
      if (forbidden && rank() == 1) forbid_reading_processes();
      expect_conformance(world());
      EXPECT_EQ(world().backend_name(), "shared memory");
      EXPECT_EQ(bytes_read_from_processes() > 1 << 20, !forbidden);
    });
  }
}

}  // namespace
}  // namespace zeroshard::test
