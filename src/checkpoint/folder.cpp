#include "checkpoint/folder.h"

#include <regex>
#include <set>

#include <boost/algorithm/string.hpp>

#include <zeroshard/checkpoint.h>

#include "base/fail.h"
#include "base/remove_tree.h"
#include "formats/deepspeed.h"

namespace zeroshard {
namespace {

constexpr const char* kLatest = "latest";
constexpr std::string_view kUnfinished = ".unfinished-";
// When a save reuses a tag, the old checkpoint is first renamed with this prefix, and is deleted
// after the new checkpoint has taken the tag.
constexpr std::string_view kReplaced = ".replaced-";
// Marks a checkpoint's folder whose files are being moved in or deleted one by one.
constexpr const char* kChanging = ".changing";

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
      R"(\.changing|manifest\.json|(weights|optimizer)-\d+-\d+(\.\d+)?\.safetensors|rank-\d+-\d+(\.\d+)?\.state)");
  std::vector<fs::directory_entry> entries = entries_of(checkpoint);
  std::erase_if(entries, [&](const fs::directory_entry& entry) {
    return std::regex_match(entry.path().filename().string(), saved);
  });
  return entries;
}

/// Ends a change of a checkpoint's folder. Deletes the saved files that its manifest does not list,
/// and without a manifest, the folder too if that leaves it empty.
void remove_unlisted_files(const fs::path& checkpoint) {
  std::set<fs::path> spared{Manifest::kFileName, kChanging};
  for (const auto& entry : users_entries(checkpoint)) spared.insert(entry.path().filename());
  if (is_ours(checkpoint)) {
    for (const Manifest::Part& part : Manifest::read(checkpoint).files) spared.insert(part.name);
  }
  for (const auto& entry : entries_of(checkpoint)) {
    if (!spared.contains(entry.path().filename())) fs::remove(entry);
  }
  fs::remove(checkpoint / kChanging);
  if (fs::is_empty(checkpoint)) fs::remove(checkpoint);
}

/// Deletes a checkpoint, but not the user's own files in it. An interruption cannot leave a part of
/// a checkpoint with its manifest.
void discard(const fs::path& checkpoint) {
  if (fs::is_symlink(checkpoint)) return void(fs::remove(checkpoint));
  if (is_ours(checkpoint)) fs::rename(checkpoint / Manifest::kFileName, checkpoint / kChanging);
  remove_unlisted_files(checkpoint);
}

void write_manifest(const fs::path& checkpoint, const Manifest& manifest) {
  const std::string encoded = manifest.encode();
  // A checkpoint that cannot be read must not take the place of one that can.
  Manifest::parse(encoded, "the new manifest");
  replace_file(checkpoint / Manifest::kFileName, encoded);
}

/// For a file system that cannot rename folders. The new files get other names than those of an
/// earlier checkpoint in `target`, so replacing the manifest switches from one to the other.
void move_file_by_file(const fs::path& staging, const fs::path& target, Manifest manifest) {
  if (fs::is_symlink(target)) fs::remove(target);
  const bool replaces = is_ours(target);
  fs::create_directory(target);
  File::create(target / kChanging);
  for (Manifest::Part& part : manifest.files) {
    const fs::path name = part.name;
    if (replaces)
      part.name = text(name.stem().string(), ".", manifest.sequence, name.extension().string());
    // Another host may have this file on its own disk.
    if (fs::exists(staging / name)) fs::rename(staging / name, target / part.name);
  }
  sync_parent(target / kChanging);
  write_manifest(staging, manifest);
  fs::rename(staging / Manifest::kFileName, target / Manifest::kFileName);
  sync_parent(target / kChanging);
  remove_unlisted_files(target);
  remove_tree(staging);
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
  refresh_folder(path);
  std::string wanted = tag;
  if (tag.empty()) {
    if (is_ours(path) || is_deepspeed_checkpoint(path)) return path;
    if (!fs::is_regular_file(path / kLatest)) {
      const auto all = list_checkpoints(path);
      return all.empty() ? std::nullopt : std::optional(all.back());
    }
    wanted = read_file(path / kLatest, 1024);
    if (wanted.starts_with("\xEF\xBB\xBF")) wanted.erase(0, 3);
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
  if (boost::trim_copy(tag) != tag || tag.starts_with("\xEF\xBB\xBF"))
    fail("the tag '", tag, "' starts or ends with a space or a byte-order mark. Remove it.");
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
  if (fs::exists(target) && !fs::exists(target / kChanging) &&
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
    } else if (std::error_code unreadable;
               !entry.is_symlink() && fs::exists(entry.path() / kChanging, unreadable)) {
      remove_unlisted_files(entry);
    }
  }
}

int64_t next_sequence(const fs::path& folder) {
  const auto all = by_sequence(folder);
  return all.empty() ? 1 : all.rbegin()->first + 1;
}

void commit_checkpoint(const fs::path& staging, const Manifest& manifest,
                       std::optional<int> keep_last) {
  const fs::path folder = staging.parent_path();
  const fs::path target = folder / manifest.tag;
  const fs::path replaced = folder / text(kReplaced, manifest.tag);
  write_manifest(staging, manifest);
  refresh_folder(staging);
  std::error_code refused;
  const bool is_taken = fs::exists(target);
  if (is_taken) fs::rename(target, replaced, refused);
  const bool replaces = is_taken && !refused;
  if (!refused) fs::rename(staging, target, refused);
  if (refused) move_file_by_file(staging, target, manifest);
  sync_parent(target);
  replace_file(folder / kLatest, manifest.tag + "\n");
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
