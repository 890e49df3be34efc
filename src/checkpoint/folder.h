#pragma once

#include <optional>

#include "base/folder_lock.h"
#include "checkpoint/manifest.h"

namespace zeroshard {

// A folder of checkpoints has one subfolder for each checkpoint, named by the checkpoint's tag, and
// a file `latest` that holds the newest tag. A subfolder gets its tag only when the checkpoint is
// complete. Until then, its name starts with a dot.

/// Finds a zeroshard or DeepSpeed checkpoint. Given a `tag`, returns the checkpoint with that tag
/// in `path`. Otherwise returns `path` if it is itself a checkpoint, or else the checkpoint that
/// `latest` names, or else the newest checkpoint in `path`, or else nullopt. Throws if `tag` or
/// `latest` names a checkpoint that does not exist.
std::optional<fs::path> find_checkpoint(const fs::path& path, const std::string& tag);
/// Calls `find_checkpoint`, and throws if it finds no checkpoint.
fs::path require_checkpoint(const fs::path& path, const std::string& tag);

/// Throws if `tag` is not a valid name, or if saving under it in `folder` would overwrite anything
/// but an earlier zeroshard checkpoint or an empty folder.
void check_tag(const fs::path& folder, const std::string& tag);
/// Returns the temporary folder into which the save with the unique name `save` writes its files.
fs::path staging_folder(const fs::path& folder, const std::string& save);

// Call the next three functions inside `FolderLock::run_alone`.

/// Cleans up after interrupted saves. Deletes the staging folders that no claim has marked. A
/// checkpoint that was moved aside to be replaced is deleted if its replacement exists, and is
/// moved back otherwise.
void tidy_folder(const FolderLock& claim, const fs::path& own_staging);
/// Returns the `Manifest::sequence` for a new checkpoint, which is above all others in `folder`.
int64_t next_sequence(const fs::path& folder);
/// Adds the manifest to `staging`, gives that folder its tag, and points `latest` at it. The other
/// files must be flushed to disk. Where folders cannot be renamed, the files move one by one.
/// If `keep_last` is set, deletes all but that many of the newest checkpoints.
/// Nothing that the user has put in the folder, or in a checkpoint, is deleted.
void commit_checkpoint(const fs::path& staging, const Manifest& manifest,
                       std::optional<int> keep_last);

}  // namespace zeroshard
