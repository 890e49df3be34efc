// Intercepts the C library's calls that change the file system or read another process, so that
// tests can make them fail.

#include "support/faults.h"

#include <dlfcn.h>
#include <sys/stat.h>
#include <sys/types.h>

#include <atomic>
#include <cerrno>

namespace zeroshard::test {
namespace {

std::atomic<int64_t> calls = 0;
std::atomic<int64_t> failing_call = 0;
std::atomic<Fault> armed = Fault::kKill;
std::atomic<Lack> lacking = Lack::kNothing;
std::atomic<bool> reads_are_broken = false;
std::atomic<bool> reading_is_forbidden = false;
std::atomic<bool> lacks_fallocate = false;
std::atomic<int64_t> bytes_from_processes = 0;

template <typename Result, typename... Arguments>
Result forward(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(::dlsym(RTLD_NEXT, name))(arguments...);
}

template <typename Result, typename... Arguments>
Result intercept(const char* name, bool needs_space, Arguments... arguments) {
  constexpr int kSigkill = 9;
  const bool due = ++calls >= failing_call && failing_call > 0;
  if (due && armed == Fault::kKill) forward<int>("raise", kSigkill);
  if (!due || !needs_space) return forward<Result>(name, arguments...);
  errno = ENOSPC;
  return -1;
}

int refuse(int error) {
  errno = error;
  return -1;
}

int sync_file(int file) {
  struct stat status{};
  if (lacking == Lack::kFolderSyncs && ::fstat(file, &status) == 0 && S_ISDIR(status.st_mode))
    return refuse(EINVAL);
  return intercept<int>("fsync", true, file);
}

int rename_file(const char* from, const char* to) {
  struct stat status{};
  if (lacking == Lack::kRenames) return refuse(ENOSYS);
  // This is gcsfuse's error.
  if (lacking == Lack::kFolderRenames && ::lstat(from, &status) == 0 && S_ISDIR(status.st_mode))
    return refuse(EMFILE);
  return intercept<int>("rename", false, from, to);
}

int link_file(const char* kind, const char* from, const char* to) {
  return lacking == Lack::kLinks ? refuse(EOPNOTSUPP) : intercept<int>(kind, false, from, to);
}

template <typename... Arguments>
ssize_t read_process(Arguments... arguments) {
  if (reading_is_forbidden) {
    errno = EPERM;
    return -1;
  }
  const auto count = forward<ssize_t>("process_vm_readv", arguments...);
  if (count > 0) bytes_from_processes += count;
  return count;
}

int allocate_space(int file, int mode, off_t offset, off_t count) {
  if (!lacks_fallocate) return forward<int>("fallocate", file, mode, offset, count);
  errno = EOPNOTSUPP;
  return -1;
}

ssize_t read_from_file(int file, void* bytes, size_t count, off_t offset) {
  static const auto kRead =
      reinterpret_cast<decltype(&read_from_file)>(::dlsym(RTLD_NEXT, "pread"));
  if (!reads_are_broken) return kRead(file, bytes, count, offset);
  errno = EIO;
  return -1;
}

}  // namespace

void break_reads(bool broken) { reads_are_broken = broken; }
void pretend_file_system_lacks(Lack lack) { lacking = lack; }
void remove_fallocate() { lacks_fallocate = true; }
void forbid_reading_processes() { reading_is_forbidden = true; }
int64_t bytes_read_from_processes() { return bytes_from_processes; }

void arm_fault(Fault fault, int64_t call) {
  armed = fault;
  failing_call = call == 0 ? 0 : calls + call;
}

}  // namespace zeroshard::test

using zeroshard::test::intercept;

#pragma GCC visibility push(default)
extern "C" {
ssize_t pwrite(int file, const void* bytes, size_t count, off_t offset) {
  return intercept<ssize_t>("pwrite", true, file, bytes, count, offset);
}
ssize_t pread(int file, void* bytes, size_t count, off_t offset) {
  return zeroshard::test::read_from_file(file, bytes, count, offset);
}
ssize_t process_vm_readv(pid_t process, const void* local, size_t local_count, const void* remote,
                         size_t remote_count, size_t flags) {
  return zeroshard::test::read_process(process, local, local_count, remote, remote_count, flags);
}
int fallocate(int file, int mode, off_t offset, off_t count) {
  return zeroshard::test::allocate_space(file, mode, offset, count);
}
int fsync(int file) { return zeroshard::test::sync_file(file); }
int mkdir(const char* path, mode_t mode) noexcept {
  return intercept<int>("mkdir", false, path, mode);
}
int rename(const char* from, const char* to) { return zeroshard::test::rename_file(from, to); }
int link(const char* from, const char* to) { return zeroshard::test::link_file("link", from, to); }
int symlink(const char* from, const char* to) {
  return zeroshard::test::link_file("symlink", from, to);
}
int remove(const char* path) { return intercept<int>("remove", false, path); }
int unlinkat(int folder, const char* path, int flags) {
  return intercept<int>("unlinkat", false, folder, path, flags);
}
}
#pragma GCC visibility pop
