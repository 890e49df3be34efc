#pragma once

#include <functional>

#include "base/file.h"

namespace zeroshard {

/// One job's claim on an output folder. Any number of the job's processes and threads may hold a
/// claim at once.
///
/// The claims are locks on single bytes of a hidden file, so the system releases those of a process
/// that dies. On a file system without locks, every claim succeeds.
class FolderLock {
 public:
  /// Creates the folder if needed. Throws if another job than `job` has a claim with the same
  /// `file_name`.
  FolderLock(const fs::path& folder, std::string_view job, const char* file_name = ".lock");
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  /// The last claim removes the hidden file. A claim that created the folder removes the folder
  /// too, if it is empty.
  ~FolderLock();

  const fs::path& folder() const { return folder_; }
  /// Tells the other claims that `name` is in use for as long as this claim lives.
  void mark(std::string_view name) const;
  /// Whether another claim has marked `name`. A rare false alarm is possible.
  bool is_marked(std::string_view name) const;
  /// Runs `work` while no other claim runs any.
  void run_alone(const std::function<void()>& work) const;
  /// Like `run_alone`, for as long as this claim lasts.
  void stay_alone() const;

 private:
  bool try_opening(int64_t job_byte);
  /// A `count` of 0 means all bytes from `first` on.
  int lock(int command, int type, int64_t first, int64_t count) const;
  bool is_held_by_others(int64_t first, int64_t count) const;
  bool file_is_in_place() const;

  fs::path folder_;
  fs::path file_;
  bool created_folder_ = false;
  int descriptor_ = -1;
};

}  // namespace zeroshard
