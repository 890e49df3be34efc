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
  int code = 0;  // 128 plus the signal, if one ended it.
  std::string output;
};

/// Forks the ranks of a job and waits for them. Fails the test if they take too long. The parent
/// must have no threads, so anything that computes with LibTorch belongs in a body.
std::vector<Ended> run_ranks(int size, const std::function<void()>& body);

/// The same, and expects every rank to pass and to exit cleanly.
void on_ranks(int size, const std::function<void()>& body);

/// A folder that this test and its ranks share. It is deleted after the test.
fs::path scratch();

/// Whether the tests run on simulated GPUs, as under `tools/dev test --simulate`.
bool simulated();

/// Call it in a rank that is about to issue other collectives than its peers do. The simulator
/// still prints its report, but the report no longer fails the run.
void diverges_on_purpose();

/// Whether matrices run whole, as under `tools/dev test --full`.
bool full();

/// Rows of indices into dimensions of these sizes: all of them if `full()`, else enough for every
/// pair of values to meet.
std::vector<std::vector<int>> combinations(const std::vector<int>& sizes);

}  // namespace zeroshard::test
