#pragma once

#include <vector>

#include "base/folder_lock.h"

namespace zeroshard {

/// Replaces several files of a folder at one moment. However the process ends, a reader finds all
/// the old files or all the new ones. Nothing is written outside the folder, and no folder is
/// renamed.
///
/// Each name first becomes a symbolic link that leads through one common link, `current`, to the
/// old file. One rename then points `current` at the new files, and these take their links' places.
///
/// Without symbolic links, as on SMB, the old files are moved away before the new ones come. A
/// reader then never finds a mixture, but a kill between those renames leaves no complete set.
class FileSwitch {
 public:
  /// Waits for other switches in the folder, and completes or undoes one that was killed.
  explicit FileSwitch(const fs::path& folder);
  FileSwitch(const FileSwitch&) = delete;
  FileSwitch& operator=(const FileSwitch&) = delete;
  ~FileSwitch();

  const fs::path& folder() const { return lock_.folder(); }
  /// A folder for temporary files, which ends with this object.
  const fs::path& scratch() const { return staging_; }
  /// Returns where to write the new file `name`, a path relative to the folder. Add the file that a
  /// reader opens first at the end.
  fs::path add(const std::string& name);
  /// Puts the new files in place. `leaving` are the present files that are replaced or removed.
  /// They are deleted, or moved to the subfolder `archive` if that is not empty.
  void commit(const std::vector<std::string>& leaving, const std::string& archive);

 private:
  fs::path link_text(const std::string& name) const;
  void switch_by_links(const std::vector<std::string>& leaving, const std::string& archive);
  /// Turns every link of a switch back into a file, whichever side `current` is on.
  void settle() const;

  FolderLock lock_;
  fs::path staging_;
  std::vector<std::string> arriving_;
};

}  // namespace zeroshard
