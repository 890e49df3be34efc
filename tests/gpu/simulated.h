#pragma once

#include <cstring>

#include "base/process.h"
#include "device/streams.h"
#include "support/common.h"

namespace zeroshard::test {

/// The fixture of tests that need the simulator's reports or counts. It sends the reports to the
/// test's own folder, so that a planted fault does not fail the whole run.
class OnSimulator : public testing::Test {
 protected:
  void SetUp() override {
    if (!simulated()) GTEST_SKIP() << "There is no simulated GPU. Run `tools/dev test --simulate`.";
    log_of_the_run_ = variable("ZEROSHARD_SIMULATOR_LOG").value_or("");
    ::setenv("ZEROSHARD_SIMULATOR_LOG", scratch().c_str(), 1);
  }
  void TearDown() override {
    if (IsSkipped()) return;
    EXPECT_EQ(take_faults(), "");
    ::setenv("ZEROSHARD_SIMULATOR_LOG", log_of_the_run_.c_str(), 1);
  }

  /// What the simulator has reported since the last call.
  static std::string take_faults() {
    const fs::path log = scratch() / "faults";
    std::string faults = fs::exists(log) ? read_file(log, 1 << 20) : "";
    fs::remove(log);
    return faults;
  }

  struct Counts {
    int64_t collectives, launches, host_syncs, peak_bytes, overlapped_collectives,
        overlapped_copies, peak_pinned_bytes;
  };
  /// Rank 0's totals so far, in a test that runs one job.
  static Counts counts() {
    Counts totals{};
    for (const auto& entry : fs::directory_iterator(scratch())) {
      const bool is_counts = entry.path().filename().string().starts_with("counts-");
      if (!is_counts || entry.file_size() < sizeof totals) continue;
      Counts found{};
      std::memcpy(&found, read_file(entry, sizeof found).data(), sizeof found);
      if (found.launches >= totals.launches) totals = found;
    }
    return totals;
  }

 private:
  std::string log_of_the_run_;
};

inline c10::Stream other_stream() {
  return c10::impl::VirtualGuardImpl(device().type()).getStreamFromGlobalPool(device());
}

}  // namespace zeroshard::test
