#include "checkpoint/folder.h"

#include <regex>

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

struct Listed {
  fs::path path;
  bool expires;  // Whether `keep_last` applies to the checkpoint.
};

/// Returns the checkpoints in `folder` by sequence number. A checkpoint whose manifest cannot be
/// read is left out, so it is neither listed nor deleted by `keep_last`.
std::multimap<int64_t, Listed> by_sequence(const fs::path& folder) {
  std::multimap<int64_t, Listed> found;
  for (const auto& entry : entries_of(folder)) {
    const std::string name = entry.path().filename();
    const bool stands_in =
        name.starts_with(kReplaced) && !fs::exists(folder / name.substr(kReplaced.size()));
    if ((name.starts_with('.') && !stands_in) || !is_ours(entry)) continue;
    try {
      const Manifest manifest = Manifest::read(entry);
      const bool is_users = entry.is_symlink() || (!manifest.tag.empty() && manifest.tag != name);
      found.emplace(manifest.sequence, Listed{entry, !is_users && !manifest.permanent});
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): skip an unreadable manifest.
    }
  }
  return found;
}

/// The entries of a checkpoint's folder that no save has written.
std::vector<fs::directory_entry> users_entries(const fs::path& checkpoint) {
  if (fs::is_symlink(checkpoint)) return {};
  const std::regex saved(
      R"(manifest\.json|(weights|optimizer)-\d+-\d+\.safetensors|rank-\d+-\d+\.state)");
  std::vector<fs::directory_entry> entries = entries_of(checkpoint);
  std::erase_if(entries, [&](const fs::directory_entry& entry) {
    return std::regex_match(entry.path().filename().string(), saved);
  });
  return entries;
}

/// Deletes a checkpoint, but not the user's own files in it. An interruption cannot leave a part of
/// a checkpoint with its manifest.
void discard(const fs::path& checkpoint) {
  if (const auto spared = users_entries(checkpoint); !spared.empty()) {
    fs::remove(checkpoint / Manifest::kFileName);
    for (const auto& entry : entries_of(checkpoint)) {
      if (std::ranges::count(spared, entry) == 0) fs::remove(entry);
    }
    return;
  }
  const fs::path doomed = checkpoint.parent_path() / text(kUnfinished, "deletion");
  remove_tree(doomed);
  fs::rename(checkpoint, doomed);
  remove_tree(doomed);
}

/// Deletes a checkpoint whose tag `successor` has taken. The user's own files move to the
/// successor.
void discard_replaced(const fs::path& replaced, const fs::path& successor) {
  for (const auto& entry : users_entries(replaced)) {
    const fs::path target = successor / entry.path().filename();
    if (!fs::exists(fs::symlink_status(target))) fs::rename(entry, target);
  }
  discard(replaced);
}

}  // namespace

std::vector<fs::path> list_checkpoints(const fs::path& folder) {
  std::vector<fs::path> paths;
  for (const auto& [sequence, listed] : by_sequence(folder)) paths.push_back(listed.path);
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
  if (const auto pointer = fs::symlink_status(folder / kLatest);
      fs::exists(pointer) && !fs::is_regular_file(pointer)) {
    fail(folder / kLatest,
         " is a folder or a link, and a save needs that name for its pointer to the newest "
         "checkpoint. Rename it.");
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

fs::path staging_folder(const fs::path& folder, const std::string& save) {
  return folder / text(kUnfinished, save);
}

void tidy_folder(const FolderLock& claim, const fs::path& own_staging) {
  const fs::path& folder = claim.folder();
  // The other saves of this rank 0 have the same name up to the last dash. They are spared even on
  // a file system without locks.
  std::string siblings = own_staging.filename();
  siblings.erase(siblings.rfind('-') + 1);
  for (const auto& entry : entries_of(folder)) {
    const std::string name = entry.path().filename();
    const bool abandoned =
        name.starts_with(kUnfinished) && !name.starts_with(siblings) && !claim.is_marked(name);
    if (abandoned || name.starts_with(text(".", kLatest, ".partial-"))) {
      remove_tree(entry);
    } else if (name.starts_with(kReplaced)) {
      const fs::path original = folder / name.substr(kReplaced.size());
      fs::exists(original) ? discard_replaced(entry, original) : fs::rename(entry, original);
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
  if (replaces) discard_replaced(replaced, target);
  if (!keep_last) return;
  std::vector<fs::path> expiring;
  for (const auto& [sequence, listed] : by_sequence(folder)) {
    if (listed.expires) expiring.push_back(listed.path);
  }
  for (int64_t i = 0; i < std::ssize(expiring) - *keep_last; ++i) discard(expiring[i]);
}

}  // namespace zeroshard
