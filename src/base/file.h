#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace zeroshard {

namespace fs = std::filesystem;

/// An open file. Reads and writes are positioned and complete, and errors name the path.
class File {
 public:
  static File open(const fs::path& path);
  static File create(const fs::path& path);
  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const fs::path& path() const { return path_; }
  int64_t size() const;
  void read(int64_t offset, std::span<char> into) const;
  std::string read(int64_t offset, int64_t count) const;
  /// Tells the kernel that reads will mostly be in order.
  void read_further_ahead() const;
  /// Maps a range for reading, for as long as the result lives.
  std::shared_ptr<const char> map(int64_t offset, int64_t count) const;
  void write(int64_t offset, std::string_view bytes);
  /// Starts writing a range to disk, so that `sync` has less left to wait for.
  void start_sync(int64_t offset, int64_t count);
  void sync();

 private:
  File(fs::path path, int flags);
  [[noreturn]] void report(std::string_view action) const;

  fs::path path_;
  int descriptor_;
};

/// The whole of a file that may have at most `limit` bytes.
std::string read_file(const fs::path& path, int64_t limit);

/// Replaces a file atomically and durably.
void replace_file(const fs::path& path, std::string_view bytes);

/// Makes the entries of the folder that holds `path` durable.
void sync_parent(const fs::path& path);

/// Throws unless `name` is one path component, so that joining it cannot leave a folder.
void check_file_name(std::string_view name, std::string_view what);

}  // namespace zeroshard
