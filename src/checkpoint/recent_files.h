#pragma once

#include <algorithm>
#include <deque>
#include <mutex>

#include "base/file.h"

namespace zeroshard {

/// Keeps the files that were opened last open, because the kernel's readahead starts afresh with
/// each descriptor. All of a checkpoint's thousands of files would exhaust the descriptors.
class RecentFiles {
 public:
  static constexpr size_t kMost = 16;

  std::shared_ptr<const File> open(const fs::path& path) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(files_, path.native(),
                                         [](const auto& file) { return file->path().c_str(); });
    if (found != files_.end()) return *found;
    if (files_.size() == kMost) files_.pop_front();
    files_.push_back(std::make_shared<const File>(File::open(path)));
    files_.back()->read_further_ahead();
    return files_.back();
  }

 private:
  std::mutex mutex_;
  std::deque<std::shared_ptr<const File>> files_;
};

}  // namespace zeroshard
