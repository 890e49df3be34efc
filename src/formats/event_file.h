#pragma once

#include <vector>

#include "base/file.h"

namespace zeroshard {

/// Writes a new TensorBoard event file in a folder. The first `write` marks a restart, which makes
/// TensorBoard discard the earlier files' events from that step on. A resumed run therefore shows
/// as one curve.
class EventFile {
 public:
  using Scalars = std::vector<std::pair<std::string, double>>;

  explicit EventFile(const fs::path& folder);
  void write(int64_t step, const Scalars& scalars);

 private:
  void append(int64_t step, const std::string& fields);

  File file_;
  int64_t size_ = 0;
  bool started_ = false;
};

}  // namespace zeroshard
