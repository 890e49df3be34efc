#pragma once

#include <string_view>

#include "base/fail.h"

namespace zeroshard {

/// Returns the contents of a text file without the UTF-8 byte-order mark that some editors add.
/// Throws if the text is UTF-16. `origin` names the file in the error message.
inline std::string_view utf8_text(std::string_view saved, std::string_view origin) {
  if (saved.starts_with("\xFF\xFE") || saved.starts_with("\xFE\xFF")) {
    fail(origin, " is encoded as UTF-16. Save it as UTF-8.");
  }
  return saved.substr(saved.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

/// Throws if `start`, the first bytes of a file, shows that the file is a Git LFS pointer.
inline void refuse_lfs_pointer(std::string_view start, std::string_view origin) {
  if (!start.starts_with("version https://git-lfs")) return;
  fail(origin, " is a Git LFS pointer and not the data. Run `git lfs pull` in its repository.");
}

}  // namespace zeroshard
