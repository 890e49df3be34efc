#pragma once

#include "support/common.h"

namespace zeroshard::test {

using Words = std::vector<std::string>;

/// The real `zeroshard` program, running in the scratch folder.
class Running {
 public:
  explicit Running(const Words& words);
  ~Running();

  void signal(int number);
  Ended wait();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Polls `holds`, and returns whether it became true within two minutes.
bool eventually(const std::function<bool()>& holds);

Words split(const std::string& line);
/// Runs a command line, and returns all its output.
std::string succeeds(const std::string& line);
/// Runs a command line, and returns only its stdout. Use this for output that a test compares or
/// parses, since a slow machine adds progress lines to stderr.
std::string stdout_of(const std::string& line);
/// Runs a command line, and returns the largest peak memory of all commands that this process has
/// run. Call it inside `on_ranks`, whose process has run none before.
int64_t peak_mib_after(const std::string& line);
void expect_failure(const std::string& line, int code, const Words& parts);

/// Writes a small model and some text, and returns the command that trains on them.
std::string training(const std::string& data = "text.txt");
/// Returns the training losses in the metrics.jsonl of the run in `folder`.
std::vector<double> losses(const std::string& folder);

}  // namespace zeroshard::test
