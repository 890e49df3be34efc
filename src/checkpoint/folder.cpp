#include "checkpoint/folder.h"

#include <boost/algorithm/string.hpp>

#include <zeroshard/checkpoint.h>

#include "base/fail.h"
#include "base/remove_tree.h"
#include "checkpoint/manifest.h"
#include "formats/deepspeed.h"

namespace zeroshard {
namespace {

constexpr const char* kLatest = "latest";
constexpr std::string_view kUnfinished = ".unfinished-";
// When a save reuses a tag, the old checkpoint is first renamed with this prefix, and is deleted
// after the new checkpoint has taken the tag.
constexpr std::string_view kReplaced = ".replaced-";

bool is_ours(const fs::path& folder) { return fs::exists(folder / Manifest::kFileName); }

std::vector<fs::directory_entry> entries_of(const fs::path& folder) {
  if (!fs::is_directory(folder)) return {};
  return {fs::directory_iterator(folder), {}};
}

std::optional<fs::path> tagged(const fs::path& folder, const std::string& tag) {
  for (const fs::path& path : {folder / tag, folder / text(kReplaced, tag)}) {
    if (is_ours(path) || is_deepspeed_checkpoint(path)) return path;
  }
  return std::nullopt;
}

/// Returns the checkpoints in `folder` by sequence number. A checkpoint whose manifest cannot be
/// read is left out, so it is neither listed nor deleted by `keep_last`.
std::multimap<int64_t, fs::path> by_sequence(const fs::path& folder) {
  std::multimap<int64_t, fs::path> found;
  for (const auto& entry : entries_of(folder)) {
    const std::string name = entry.path().filename();
    const bool stands_in =
        name.starts_with(kReplaced) && !fs::exists(folder / name.substr(kReplaced.size()));
    if ((name.starts_with('.') && !stands_in) || !is_ours(entry)) continue;
    try {
      found.emplace(Manifest::read(entry).sequence, entry);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): skip an unreadable manifest.
    }
  }
  return found;
}

// Deletes a checkpoint. The folder is renamed first, so that an interruption cannot leave a
// half-deleted checkpoint under a tag.
void discard(const fs::path& checkpoint) {
  const fs::path doomed = checkpoint.parent_path() / text(kUnfinished, "deletion");
  remove_tree(doomed);
  fs::rename(checkpoint, doomed);
  remove_tree(doomed);
}

}  // namespace

std::vector<fs::path> list_checkpoints(const fs::path& folder) {
  std::vector<fs::path> paths;
  for (const auto& [sequence, path] : by_sequence(folder)) paths.push_back(path);
  return paths;
}

std::optional<fs::path> find_checkpoint(const fs::path& path, const std::string& tag) {
  std::string wanted = tag;
  if (tag.empty()) {
    if (is_ours(path) || is_deepspeed_checkpoint(path)) return path;
    if (!fs::is_regular_file(path / kLatest)) {
      const auto all = list_checkpoints(path);
      return all.empty() ? std::nullopt : std::optional(all.back());
    }
    wanted = read_file(path / kLatest, 1024);
    boost::erase_first(wanted, "\xEF\xBB\xBF");
    boost::trim(wanted);
  }
  const std::string what = tag.empty() ? text("the tag in ", path / kLatest) : "the tag";
  check_file_name(wanted, what);
  if (auto found = tagged(path, wanted)) return found;
  std::vector<fs::path> tags;
  for (const fs::path& other : list_checkpoints(path)) tags.push_back(other.filename());
  fail(what, " is '", wanted, "', but ", path / wanted / Manifest::kFileName,
       " does not exist. The complete checkpoints there are: [", listing(tags), "].");
}

fs::path require_checkpoint(const fs::path& path, const std::string& tag) {
  if (auto found = find_checkpoint(path, tag)) return *found;
  fail("there is no checkpoint in ", path,
       ". Give the folder that was given to save_checkpoint or "
       "to --out, or one checkpoint inside it.");
}

void check_tag(const fs::path& folder, const std::string& tag) {
  check_file_name(tag, "the tag");
  if (tag.starts_with(kLatest) && (tag == kLatest || tag.ends_with(".partial"))) {
    fail("the tag '", tag,
         "' is the name of the pointer to the newest checkpoint. Choose another.");
  }
  if (boost::trim_copy(tag) != tag)
    fail("the tag '", tag, "' starts or ends with a space. Remove it.");
  if (is_ours(folder)) {
    fail(folder, " is itself a checkpoint. Save into the folder that holds it.");
  }
  const fs::path target = folder / tag;
  if (fs::exists(target) &&
      !(is_ours(target) &&
        read_file(target / Manifest::kFileName, Manifest::kMostBytes).find("zeroshard") !=
            std::string::npos) &&
      !(fs::is_directory(target) && fs::is_empty(target))) {
    fail(target, " exists and is not a zeroshard checkpoint. Move it, or choose another tag.");
  }
}

fs::path staging_folder(const fs::path& folder, const std::string& job, int64_t id) {
  return folder / text(kUnfinished, job, "-", id);
}

void tidy_folder(const fs::path& folder, const std::string& job) {
  for (const auto& entry : entries_of(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kUnfinished) && !name.starts_with(text(kUnfinished, job))) {
      remove_tree(entry);
    } else if (name.starts_with(kReplaced)) {
      const fs::path original = folder / name.substr(kReplaced.size());
      fs::exists(original) ? discard(entry) : fs::rename(entry, original);
    }
  }
}

int64_t next_sequence(const fs::path& folder) {
  const auto all = by_sequence(folder);
  return all.empty() ? 1 : all.rbegin()->first + 1;
}

void commit_checkpoint(const fs::path& staging, const std::string& tag,
                       std::optional<int> keep_last) {
  const fs::path folder = staging.parent_path();
  const fs::path target = folder / tag;
  const fs::path replaced = folder / text(kReplaced, tag);
  const bool replaces = fs::exists(target);
  if (replaces) fs::rename(target, replaced);
  fs::rename(staging, target);
  sync_parent(target);
  replace_file(folder / kLatest, tag + "\n");
  sync_parent(fs::canonical(folder));
  if (replaces) discard(replaced);
  if (!keep_last) return;
  const auto all = list_checkpoints(folder);
  for (int64_t i = 0; i < std::ssize(all) - *keep_last; ++i) discard(all[i]);
}

}  // namespace zeroshard
