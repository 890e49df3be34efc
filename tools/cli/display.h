#pragma once

#include <chrono>
#include <memory>
#include <string>

namespace indicators {
class ProgressBar;
}

namespace zeroshard::cli {

/// Progress on stderr: a bar on a terminal. Elsewhere, a plain line for each tenth of the work, if
/// that is slow enough to be worth watching or has a status to show.
class ProgressDisplay {
 public:
  explicit ProgressDisplay(std::string title, bool shown = true);
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;
  ~ProgressDisplay();

  void operator()(int64_t done, int64_t total, const std::string& status = {});

 private:
  std::string title_;
  bool shown_;
  int64_t tenth_ = -1;
  std::chrono::steady_clock::time_point drawn_ = std::chrono::steady_clock::now();
  std::unique_ptr<indicators::ProgressBar> bar_;
};

/// Such as "1.50 GiB".
std::string in_units(int64_t bytes);

}  // namespace zeroshard::cli
