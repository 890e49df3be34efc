#pragma once

#include <algorithm>
#include <deque>
#include <mutex>

#include "base/file.h"

namespace zeroshard {

/// A thread-safe cache of the most recently opened files. Reusing a descriptor is faster, because
/// the kernel's readahead starts over with each new descriptor. The cache is limited to `kMost`
/// files, because a checkpoint can have more files than a process may keep open.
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
