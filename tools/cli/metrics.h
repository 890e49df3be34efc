#pragma once

#include <fstream>

#include "base/file.h"
#include "base/json.h"

namespace zeroshard::cli {

/// A run's metrics.jsonl.
class Metrics {
 public:
  /// Drops the lines after `last_step`, which a resumed run will write again.
  Metrics(const fs::path& folder, int64_t last_step);

  void write(json::object entry);

 private:
  fs::path path_;
  std::ofstream out_;
};

}  // namespace zeroshard::cli
