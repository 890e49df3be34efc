#pragma once

#include <atomic>
#include <future>
#include <list>

#include <zeroshard/checkpoint.h>

#include "base/folder_lock.h"
#include "checkpoint/contents.h"

namespace zeroshard {

/// Claims on the folders of the latest saves, which keep other jobs out of those folders between
/// two saves.
using FolderClaims = std::list<FolderLock>;

/// Collective over `groups.all`. Writes a checkpoint into a new folder inside `folder`, and returns
/// the new folder's path. If any rank fails, all ranks throw, and earlier checkpoints are intact.
fs::path write_checkpoint(const CheckpointContents& contents, ProcessGroups& groups,
                          const fs::path& folder, const SaveOptions& options, FolderClaims& claims);

/// Does what `write_checkpoint` does, but writes the files on another thread.
class BackgroundSave {
 public:
  /// Collective. Queues copies of the tensors to host memory, so the caller may change them
  /// afterwards.
  BackgroundSave(const CheckpointContents& contents, ProcessGroups& groups, const fs::path& folder,
                 const SaveOptions& options, FolderClaims& claims);
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;
  /// Waits for the save. An error that `finish` has not thrown is printed, and the process will
  /// then exit with a failure.
  ~BackgroundSave();

  const fs::path& path() const { return path_; }
  /// Whether the save has ended with an error. This call does not wait.
  bool failed() const { return failed_; }
  /// Waits for the save, and throws on every rank if the save failed on any rank.
  void finish() { result_.get(); }

 private:
  fs::path path_;
  std::atomic<bool> failed_ = false;
  std::future<void> result_;
};

/// What the public `save_checkpoint` does, for any model.
ZEROSHARD_API fs::path save_checkpoint(const ModelView& model, const fs::path& folder,
                                       const SaveOptions& options);

}  // namespace zeroshard
