#pragma once

#include <chrono>
#include <memory>
#include <string>

namespace indicators {
class ProgressBar;
}

namespace zeroshard::cli {

/// Shows progress on stderr. A terminal gets a bar. Any other output gets a plain line for each
/// tenth of the work, but only if the work is slow or has a status to show.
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
