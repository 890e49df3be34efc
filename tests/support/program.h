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

/// Whether `holds` comes true within two minutes.
bool eventually(const std::function<bool()>& holds);

Words split(const std::string& line);
/// Runs a command line, and returns all its output.
std::string succeeds(const std::string& line);
/// Use it for output that is compared or parsed. A slow machine adds progress lines to stderr.
std::string stdout_of(const std::string& line);
void expect_failure(const std::string& line, int code, const Words& parts);

/// Writes a small model and some text, and returns the command that trains on them.
std::string training(const std::string& data = "text.txt");
/// Those in a run's metrics.jsonl.
std::vector<double> losses(const std::string& folder);

}  // namespace zeroshard::test
