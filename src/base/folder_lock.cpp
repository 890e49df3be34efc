#include "base/folder_lock.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include <boost/scope/scope_exit.hpp>

#include "base/fail.h"
#include "base/hash.h"
#include "base/notice.h"

namespace zeroshard {
namespace {

// Byte 0 is locked by `run_alone` and `stay_alone`. A name or a job is hashed to one byte of its
// own span.
constexpr int64_t kSpan = int64_t{1} << 29;
constexpr int64_t kFirstMark = kSpan;
constexpr int64_t kFirstJob = 2 * kSpan;

int64_t byte_of(std::string_view name, int64_t first) {
  return first + 1 + static_cast<int64_t>(hash_bytes(name) % (kSpan - 1));
}

struct flock byte_range(int type, int64_t first, int64_t count) {
  struct flock range{};
  range.l_type = static_cast<int16_t>(type);
  range.l_whence = SEEK_SET;
  range.l_start = first;
  range.l_len = count;
  return range;
}

}  // namespace

FolderLock::FolderLock(const fs::path& folder, std::string_view job, const char* file_name)
    : folder_(fs::absolute(folder)), file_(folder_ / file_name) {
  const int64_t own = byte_of(job, kFirstJob);
  // The last claim may remove the file at the moment when this one opens it.
  constexpr int kMostTries = 100;
  for (int tries = 1; !try_opening(own); ++tries) {
    if (tries == kMostTries)
      fail("cannot lock ", file_, ", because it keeps vanishing. Choose another folder.");
  }
  if (is_held_by_others(kFirstJob, own - kFirstJob) || is_held_by_others(own + 1, 0)) {
    ::close(descriptor_);
    fail("another running job writes to ", folder_,
         ". Wait for that job to end, or choose another folder.");
  }
}

bool FolderLock::try_opening(int64_t job_byte) {
  std::error_code error;
  created_folder_ = fs::create_directories(folder_, error) || created_folder_;
  if (error) fail("cannot create the folder ", folder_, ": ", error.message());
  descriptor_ = ::open(file_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor_ < 0 && errno == ENOENT) return false;
  if (descriptor_ < 0)
    fail("cannot write to ", folder_, ": ", std::generic_category().message(errno));
  lock(F_OFD_SETLKW, F_RDLCK, job_byte, 1);
  if (file_is_in_place()) return true;
  ::close(descriptor_);
  return false;
}

FolderLock::~FolderLock() {
  // Let go first, so that of two claims that end together, the later one finds the file free.
  lock(F_OFD_SETLK, F_UNLCK, 0, 0);
  if (lock(F_OFD_SETLK, F_WRLCK, 0, 0) == 0 && file_is_in_place()) ::unlink(file_.c_str());
  ::close(descriptor_);
  if (created_folder_) ::rmdir(folder_.c_str());
}

int FolderLock::lock(int command, int type, int64_t first, int64_t count) const {
  struct flock range = byte_range(type, first, count);
  return static_cast<int>(TEMP_FAILURE_RETRY(::fcntl(descriptor_, command, &range)));
}

bool FolderLock::is_held_by_others(int64_t first, int64_t count) const {
  struct flock range = byte_range(F_WRLCK, first, count);
  return ::fcntl(descriptor_, F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
}

bool FolderLock::file_is_in_place() const {
  struct stat opened{};
  struct stat named{};
  return ::fstat(descriptor_, &opened) == 0 && ::stat(file_.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

void FolderLock::mark(std::string_view name) const {
  lock(F_OFD_SETLKW, F_RDLCK, byte_of(name, kFirstMark), 1);
}

bool FolderLock::is_marked(std::string_view name) const {
  return is_held_by_others(byte_of(name, kFirstMark), 1);
}

void FolderLock::stay_alone() const {
  if (lock(F_OFD_SETLK, F_WRLCK, 0, 1) != 0 && is_held_by_others(0, 1)) {
    print_notice("waiting until another process has written to ", folder_, ".");
    lock(F_OFD_SETLKW, F_WRLCK, 0, 1);
  }
}

void FolderLock::run_alone(const std::function<void()>& work) const {
  lock(F_OFD_SETLKW, F_WRLCK, 0, 1);
  const boost::scope::scope_exit unlock([this] { lock(F_OFD_SETLK, F_UNLCK, 0, 1); });
  work();
}

}  // namespace zeroshard
