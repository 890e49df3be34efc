#pragma once

#include <filesystem>
#include <vector>

namespace zeroshard {

/// Removes a file, or a folder and its contents. Use this instead of `std::filesystem::remove_all`:
/// PyTorch's wheel exports its own copy of that function, which overrides the standard library's
/// and crashes.
inline void remove_tree(const std::filesystem::path& path, std::error_code& error) {
  namespace fs = std::filesystem;
  if (fs::is_directory(fs::symlink_status(path, error))) {
    for (const auto& entry : std::vector(fs::directory_iterator(path, error), {})) {
      remove_tree(entry.path(), error);
    }
  }
  fs::remove(path, error);
}

inline void remove_tree(const std::filesystem::path& path) {
  std::error_code error;
  remove_tree(path, error);
  if (error) throw std::filesystem::filesystem_error("cannot remove", path, error);
}

}  // namespace zeroshard
