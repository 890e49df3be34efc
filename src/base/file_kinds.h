#pragma once

#include <string_view>

#include "base/fail.h"

namespace zeroshard {

/// Text as an editor saved it, without the byte-order mark. Refuses UTF-16.
inline std::string_view utf8_text(std::string_view saved, std::string_view origin) {
  if (saved.starts_with("\xFF\xFE") || saved.starts_with("\xFE\xFF")) {
    fail(origin, " is encoded as UTF-16. Save it as UTF-8.");
  }
  return saved.substr(saved.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

inline void refuse_lfs_pointer(std::string_view start, std::string_view origin) {
  if (!start.starts_with("version https://git-lfs")) return;
  fail(origin, " is a Git LFS pointer and not the data. Run `git lfs pull` in its repository.");
}

}  // namespace zeroshard
