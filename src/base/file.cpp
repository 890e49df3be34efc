#include "base/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include <boost/scope/scope_exit.hpp>
#include <boost/scope/scope_fail.hpp>
#include <boost/scope/unique_fd.hpp>

#include "base/fail.h"
#include "base/process.h"

namespace zeroshard {

File::File(fs::path path, int flags)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) report((flags & O_CREAT) != 0 ? "create" : "open");
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      opened_version_(std::exchange(other.opened_version_, std::nullopt)) {}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

// O_NONBLOCK keeps a named pipe from hanging the open. It has no effect on regular files.
File File::open(const fs::path& path) { return {path, O_RDONLY | O_NONBLOCK}; }
File File::create(const fs::path& path) { return {path, O_WRONLY | O_CREAT | O_TRUNC}; }

File File::open_unchanging(const fs::path& path) {
  File file = open(path);
  file.opened_version_ = file.version();
  return file;
}

File File::create_unnamed(const fs::path& folder) {
  const fs::path path = folder / text(".zeroshard-swap-", unique_name());
  const boost::scope::scope_exit remove_name([&] { ::unlink(path.c_str()); });
  return {path, O_RDWR | O_CREAT | O_EXCL | O_DIRECT};
}

void File::report(std::string_view action) const {
  const std::string reason = std::generic_category().message(errno);
  fail("cannot ", action, " ", path_, ": ", reason);
}

int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) report("examine");
  if (!S_ISREG(status.st_mode)) fail(path_, " is not a regular file. Give the path of a file.");
  return status.st_size;
}

std::pair<int64_t, int64_t> File::version() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) report("examine");
  return {status.st_size, status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

void File::require_unchanged() const {
  if (!opened_version_ || version() == *opened_version_) return;
  fail(path_, " has changed since it was opened, and some of its weights had not been read yet. ",
       "Load the model again, and leave its files as they are until the engine is made.");
}

bool File::is_in_memory() const {
  struct statfs system{};
  if (::fstatfs(descriptor_, &system) != 0) report("examine");
  return system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC;
}

void File::read(int64_t offset, std::span<char> into) const {
  while (!into.empty()) {
    const ssize_t count = ::pread(descriptor_, into.data(), into.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) report("read");
    if (count == 0) fail(path_, " is truncated: it ends before byte ", offset, ". Copy it again.");
    into = into.subspan(count);
    offset += count;
  }
  require_unchanged();
}

std::string File::read(int64_t offset, int64_t count) const {
  std::string bytes(count, '\0');
  read(offset, bytes);
  return bytes;
}

void File::read_further_ahead() const { ::posix_fadvise(descriptor_, 0, 0, POSIX_FADV_SEQUENTIAL); }

std::shared_ptr<const char> File::map(int64_t offset, int64_t count) const {
  require_unchanged();
  const int64_t skipped = offset % ::sysconf(_SC_PAGESIZE);
  const size_t length = skipped + count + 1;
  void* base = ::mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor_, offset - skipped);
  if (base == MAP_FAILED) report("map");
  return {static_cast<const char*>(base) + skipped, [=](const char*) { ::munmap(base, length); }};
}

void File::write(int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) report("write");
    bytes.remove_prefix(count);
    offset += count;
  }
}

void File::start_sync(int64_t offset, int64_t count) {
  // The result is ignored because this call is only a hint. `sync` reports any write failure.
  ::sync_file_range(descriptor_, offset, count, SYNC_FILE_RANGE_WRITE);
}

void File::sync() {
  if (::fsync(descriptor_) != 0) report("write");
}

void File::reserve(int64_t offset, int64_t count) {
  // posix_fallocate would fall back to writing single bytes, which direct I/O refuses.
  if (::fallocate(descriptor_, 0, offset, count) == 0) return;
  if (errno != EOPNOTSUPP) report("enlarge");
  if (size() < offset + count && ::ftruncate(descriptor_, offset + count) != 0) report("enlarge");
}

// NOLINTNEXTLINE(readability-make-member-function-const): the file's contents change.
bool File::discard(int64_t offset, int64_t count) {
  return ::fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, count) == 0;
}

void require_space(const fs::path& folder, int64_t bytes, std::string_view what,
                   std::string_view remedy) {
  // Some network file systems report a capacity of zero, which says nothing about their space.
  const fs::space_info space = fs::space(folder);
  if (space.capacity == 0 || std::cmp_greater_equal(space.available, bytes)) return;
  fail(what, " needs ", (bytes >> 20) + 1, " MiB in ", folder, ", but that disk has only ",
       space.available >> 20, " MiB free. ", remedy);
}

std::string read_file(const fs::path& path, int64_t limit) {
  const File file = File::open(path);
  const int64_t size = file.size();
  if (size > limit) {
    fail(path, " has ", size, " bytes, and the limit for this kind of file is ", limit,
         ". Check that it is the file you meant.");
  }
  return file.read(0, size);
}

void replace_file(const fs::path& path, const std::function<void(File&)>& write) {
  constexpr size_t kLongestStem = 200;
  const fs::path partial =
      path.parent_path() /
      text(".", path.filename().string().substr(0, kLongestStem), ".partial-", unique_name());
  const boost::scope::scope_fail clean_up([&] { ::unlink(partial.c_str()); });
  File file = File::create(partial);
  write(file);
  file.sync();
  fs::rename(partial, path);
  sync_parent(path);
}

void replace_file(const fs::path& path, std::string_view bytes) {
  replace_file(path, [&](File& file) { file.write(0, bytes); });
}

void sync_parent(const fs::path& path) {
  const fs::path folder = fs::absolute(path).parent_path();
  const boost::scope::unique_fd opened(::open(folder.c_str(), O_RDONLY | O_CLOEXEC));
  if (opened && ::fsync(opened.get()) == 0) return;
  const int error = errno;
  if (std::ranges::count(std::array{EACCES, EPERM, EINVAL, EOPNOTSUPP, ENOSYS, EBADF}, error) == 0)
    fail("cannot write ", folder, ": ", std::generic_category().message(error));
}

void refresh_folder(const fs::path& folder) {
  std::error_code ignored;
  const fs::directory_iterator opened(folder, ignored);
}

void require_safe_saves(const fs::path& folder) {
  const fs::path probe = folder / text(".zeroshard-probe-", unique_name());
  const boost::scope::scope_exit clean_up([&] { ::unlink(probe.c_str()); });
  try {
    // The second round renames one file over another.
    for (int round = 0; round < 2; ++round) {
      replace_file(probe, [](File& file) {
        file.write(1, "b");
        file.write(0, "a");
      });
    }
  } catch (const std::exception& error) {
    fail("nothing can be saved safely in ", folder, ": ", error.what(),
         ". Choose a folder with free space, whose files can be written in any order and renamed. "
         "To use an object store, save to a disk, and copy the result.");
  }
}

void check_file_name(std::string_view name, std::string_view what) {
  constexpr size_t kLongest = 200;
  const bool plain = !name.empty() && name.size() <= kLongest && name.front() != '.' &&
                     name.find_first_of(std::string_view("/\\\n\r\0", 5)) == std::string_view::npos;
  if (!plain) {
    fail(what, " is '", name.substr(0, kLongest), "', which is not a plain file name. Use 1 to ",
         kLongest, " bytes, with no slash, line break or leading dot.");
  }
}

void check_relative_path(const fs::path& name, std::string_view what) {
  if (name.empty()) check_file_name("", what);
  for (const fs::path& part : name) check_file_name(part.native(), what);
}

}  // namespace zeroshard
