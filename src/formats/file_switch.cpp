#include "formats/file_switch.h"

#include <set>

#include "base/failure_of.h"
#include "base/json.h"
#include "base/remove_tree.h"

namespace zeroshard {
namespace {

constexpr const char* kStagingFolder = ".zeroshard-export";
// In the staging folder: the names of a switch by links, and its archive.
constexpr const char* kJournal = "journal.json";

bool is_present(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

void move_file(const fs::path& from, const fs::path& to) {
  fs::create_directories(to.parent_path());
  fs::rename(from, to);
}

/// Gives a file a second name. It is copied only where there are no hard links.
void duplicate(const fs::path& from, const fs::path& to) {
  fs::create_directories(to.parent_path());
  if (fs::is_symlink(from)) return fs::create_symlink(fs::weakly_canonical(from), to);
  std::error_code unsupported;
  fs::create_hard_link(from, to, unsupported);
  if (!unsupported) return;
  fs::copy_file(from, to);
  File::open(to).sync();
}

}  // namespace

// A training job may use the folder at the same time, since its files are others.
FileSwitch::FileSwitch(const fs::path& folder)
    : lock_(folder, "any export", ".export.lock"), staging_(lock_.folder() / kStagingFolder) {
  lock_.stay_alone();
  settle();
  remove_tree(staging_);
  fs::create_directory(staging_);
}

FileSwitch::~FileSwitch() {
  std::ignore = failure_of([&] {
    settle();
    remove_tree(staging_);
  });
}

fs::path FileSwitch::add(const std::string& name) {
  check_relative_path(name, "a file of the model");
  arriving_.push_back(name);
  fs::path path = staging_ / "new" / name;
  fs::create_directories(path.parent_path());
  return path;
}

fs::path FileSwitch::link_text(const std::string& name) const {
  return (staging_ / "current" / name).lexically_relative((folder() / name).parent_path());
}

void FileSwitch::commit(const std::vector<std::string>& leaving, const std::string& archive) {
  const bool is_one_rename = arriving_.size() == 1 && leaving == arriving_;
  std::error_code no_links;
  if (!leaving.empty() && !is_one_rename) {
    fs::create_directory_symlink("old", staging_ / "current", no_links);
    if (!no_links) return switch_by_links(leaving, archive);
  }
  const fs::path old = archive.empty() ? staging_ / "old" : folder() / archive;
  for (const std::string& name : leaving) {
    if (!is_one_rename) move_file(folder() / name, old / name);
    if (is_one_rename && !archive.empty()) duplicate(folder() / name, old / name);
  }
  for (const std::string& name : arriving_) move_file(staging_ / "new" / name, folder() / name);
  for (const std::string& name : arriving_) sync_parent(folder() / name);
  sync_parent(fs::canonical(folder()));
}

void FileSwitch::switch_by_links(const std::vector<std::string>& leaving,
                                 const std::string& archive) {
  std::set<std::string> names(leaving.begin(), leaving.end());
  names.insert(arriving_.begin(), arriving_.end());
  for (const std::string& name : leaving) duplicate(folder() / name, staging_ / "old" / name);
  sync_parent(staging_ / "old" / leaving.front());
  replace_file(staging_ / kJournal, json::serialize(json::object{{"names", json::value_from(names)},
                                                                 {"archive", archive}}));
  const auto link = [&](const fs::path& target, const fs::path& place) {
    fs::create_symlink(target, staging_ / "link");
    move_file(staging_ / "link", place);
    sync_parent(place);
  };
  for (const std::string& name : names) link(link_text(name), folder() / name);
  link("new", staging_ / "current");
  settle();
  for (const std::string& name : names) sync_parent(folder() / name);
}

void FileSwitch::settle() const {
  if (!fs::exists(staging_ / kJournal)) return;
  const json::object journal = read_relaxed_json(staging_ / kJournal);
  const bool has_switched = fs::read_symlink(staging_ / "current") == "new";
  const std::string archive(journal.at("archive").as_string());
  if (!archive.empty()) check_file_name(archive.substr(1), "the archive of an unfinished export");
  for (const auto& name : json::value_to<std::vector<std::string>>(journal.at("names"))) {
    check_relative_path(name, "a file of an unfinished export");
    const fs::path place = folder() / name;
    const fs::path old = staging_ / "old" / name;
    if (has_switched && !archive.empty() && is_present(old))
      move_file(old, folder() / archive / name);
    if (!fs::is_symlink(place) || fs::read_symlink(place) != link_text(name)) continue;
    const fs::path file = has_switched ? staging_ / "new" / name : old;
    is_present(file) ? fs::rename(file, place) : void(fs::remove(place));
  }
  fs::remove(staging_ / kJournal);
}

}  // namespace zeroshard
