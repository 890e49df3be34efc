#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <gtest/gtest.h>

/// A test whose body runs on real processes, once for each world size that follows its name.
#define RANKS_TEST(suite, name, ...)                                                             \
  static void suite##_##name##_body();                                                           \
  TEST(suite, name) {                                                                            \
    for (const int size : {__VA_ARGS__}) zeroshard::test::on_ranks(size, suite##_##name##_body); \
  }                                                                                              \
  static void suite##_##name##_body()

namespace zeroshard::test {

namespace fs = std::filesystem;

struct Ended {
  int code = 0;  // The exit code, or 128 plus the number of the signal that ended the process.
  std::string output;
};

/// Forks `size` ranks that each run `body`, and waits for them. Fails the test if they take too
/// long. The parent process must have no threads, so anything that computes with LibTorch belongs
/// in `body`.
std::vector<Ended> run_ranks(int size, const std::function<void()>& body);

/// Calls run_ranks, and expects every rank to pass and to exit cleanly. Returns what rank 0
/// printed.
std::string on_ranks(int size, const std::function<void()>& body);

/// A folder that this test and its ranks share. It is deleted after the test.
fs::path scratch();

/// Whether the tests run on simulated GPUs, as under `tools/dev test --simulate`.
bool simulated();

/// Call this before a rank deliberately issues different collectives from its peers. The simulator
/// still prints its report, but the report no longer fails the run.
void diverges_on_purpose();

/// Whether tests try every combination of their settings, as under `tools/dev test --full`.
bool full();

/// Returns combinations of settings, where setting `i` is an index below `sizes[i]`. If `full()` is
/// true, returns every combination. Otherwise returns enough for every pair of values to occur
/// together.
std::vector<std::vector<int>> combinations(const std::vector<int>& sizes);

}  // namespace zeroshard::test
