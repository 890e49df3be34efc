#pragma once

#include <filesystem>
#include <fstream>
#include <regex>

namespace zeroshard {

/// The lowest memory limit of this process's control group and of the groups above it, in version 1
/// or 2. Containers and Slurm set such limits. Returns INT64_MAX if there is none.
inline int64_t cgroup_memory_limit(const std::filesystem::path& root = "/") {
  const std::regex entry(R"(\d+:(|(?:.*,)?memory(?:,.*)?):/(.*))");
  int64_t lowest = INT64_MAX;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    std::smatch parts;
    if (!std::regex_match(line, parts, entry)) continue;
    const bool is_version_2 = parts.length(1) == 0;
    const auto mount = root / (is_version_2 ? "sys/fs/cgroup" : "sys/fs/cgroup/memory");
    const char* file = is_version_2 ? "memory.max" : "memory.limit_in_bytes";
    for (std::filesystem::path group = parts.str(2);; group = group.parent_path()) {
      // A group with no limit has the word "max" there, or no such file.
      if (int64_t limit = 0; std::ifstream(mount / group / file) >> limit)
        lowest = std::min(lowest, limit);
      if (!group.has_relative_path()) break;
    }
  }
  return lowest;
}

}  // namespace zeroshard
