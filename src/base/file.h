#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace zeroshard {

namespace fs = std::filesystem;

/// An open file. Each read or write takes an explicit offset, and either transfers all the
/// requested bytes or throws. Error messages include the path.
class File {
 public:
  /// Opens an existing file for reading.
  static File open(const fs::path& path);
  /// Like `open`, for a file that may be read long afterwards. A read throws if the file has been
  /// written to since.
  static File open_unchanging(const fs::path& path);
  /// Opens a file for writing. An existing file is truncated.
  static File create(const fs::path& path);
  /// Creates a file in `folder` that has no name, so the system frees its space when the process
  /// ends in any way. Its reads and writes bypass the page cache, and their offsets, lengths and
  /// addresses must be multiples of `kDirectAlignment`.
  static File create_unnamed(const fs::path& folder);
  static constexpr int64_t kDirectAlignment = 4096;
  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const fs::path& path() const { return path_; }
  int64_t size() const;
  /// Whether the file system keeps its files in memory, as tmpfs does.
  bool is_in_memory() const;
  /// Throws if a file from `open_unchanging` has been written to since it was opened.
  void require_unchanged() const;
  void read(int64_t offset, std::span<char> into) const;
  std::string read(int64_t offset, int64_t count) const;
  /// Tells the kernel that reads will mostly be in order.
  void read_further_ahead() const;
  /// Memory-maps a range of the file for reading. The mapping lasts as long as the returned
  /// pointer.
  std::shared_ptr<const char> map(int64_t offset, int64_t count) const;
  void write(int64_t offset, std::string_view bytes);
  /// Starts writing a range to disk, so that `sync` has less left to wait for.
  void start_sync(int64_t offset, int64_t count);
  void sync();
  /// Allocates the disk's space for a range, or only lengthens the file if the file system cannot
  /// do that. Bytes that were not in use read as zeros.
  void reserve(int64_t offset, int64_t count);
  /// Frees the disk's space for a range. Returns false if the file system cannot do that.
  bool discard(int64_t offset, int64_t count);

 private:
  File(fs::path path, int flags);
  [[noreturn]] void report(std::string_view action) const;

  /// The size, and the time of the last write in nanoseconds.
  std::pair<int64_t, int64_t> version() const;

  fs::path path_;
  int descriptor_;
  std::optional<std::pair<int64_t, int64_t>> opened_version_;
};

/// Returns the contents of a file. Throws if the file is larger than `limit` bytes.
std::string read_file(const fs::path& path, int64_t limit);

/// Replaces a file atomically and durably. `write` fills a hidden file, which then takes the name
/// `path`.
void replace_file(const fs::path& path, const std::function<void(File&)>& write);
void replace_file(const fs::path& path, std::string_view bytes);

/// Throws unless the disk that holds `folder` has room for `bytes` more. `what` says what those
/// bytes are, and `remedy` ends the message.
void require_space(const fs::path& folder, int64_t bytes, std::string_view what,
                   std::string_view remedy);

/// Calls fsync on the folder that contains `path`, so that a newly created or renamed entry
/// survives a crash. Does nothing if that folder may not be read, or its file system cannot sync
/// folders.
void sync_parent(const fs::path& path);

/// Makes this host see the entries that other hosts have added to `folder`. NFS remembers that a
/// name was missing until the folder is opened again.
void refresh_folder(const fs::path& folder);

/// Throws unless files in `folder` can be written in any order, synced and renamed, without which
/// no save is safe.
void require_safe_saves(const fs::path& folder);

/// Throws unless `name` is a single path component, so that `folder / name` cannot point outside
/// the folder. `what` describes the name in the error message.
void check_file_name(std::string_view name, std::string_view what);
/// Like `check_file_name`, for a name that may also lie in subfolders.
void check_relative_path(const fs::path& name, std::string_view what);

}  // namespace zeroshard
