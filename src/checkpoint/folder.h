#pragma once

#include <optional>

#include "base/file.h"

namespace zeroshard {

// A folder of checkpoints has one subfolder for each tag, and the file `latest`. Only complete
// checkpoints ever carry a tag's name: everything unfinished has a name that starts with a dot.

/// The checkpoint that `path` is, or else the one in it that `tag` or `latest` names. Also finds
/// DeepSpeed's. Empty if `path` has none and no tag was asked for.
std::optional<fs::path> find_checkpoint(const fs::path& path, const std::string& tag);
/// The same, but throws if there is none.
fs::path require_checkpoint(const fs::path& path, const std::string& tag);

/// Throws unless a checkpoint can take this tag without destroying something else.
void check_tag(const fs::path& folder, const std::string& tag);
/// Where the save `id` of the job `job` collects its files.
fs::path staging_folder(const fs::path& folder, const std::string& job, int64_t id);
/// Deletes what other, interrupted jobs left behind, and completes their renames.
void tidy_folder(const fs::path& folder, const std::string& job);
int64_t next_sequence(const fs::path& folder);
/// Gives a complete, durable staging folder its tag, and points `latest` at it.
void commit_checkpoint(const fs::path& staging, const std::string& tag,
                       std::optional<int> keep_last);

}  // namespace zeroshard
