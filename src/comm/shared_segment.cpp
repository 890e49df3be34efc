#include "comm/shared_segment.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <c10/util/ScopeExit.h>

#include "base/fail.h"
#include "base/hash.h"

namespace zeroshard {
namespace {

namespace interprocess = boost::interprocess;

// The target for the total size of all slots. It is small enough to stay in the processor's cache,
// and large enough that a rank seldom waits for a free slot.
constexpr int64_t kSegmentBytes = int64_t{8} << 20;

/// Describes the lock that each member holds on its own byte of the segment. The kernel releases
/// the lock when the process ends, which lets the other members detect that.
struct flock life_lock(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

}  // namespace

SharedSegment::SharedSegment(const std::string& name, int rank, int size)
    : size_(size),
      slot_bytes_(std::max<int64_t>(kSegmentBytes / kSlots / size / 64 * 64, 1024 * size)) {
  if (rank == 0) {
    object_ = {interprocess::create_only, name.c_str(), interprocess::read_write,
               interprocess::permissions(0600)};
    const int64_t bytes = size * (static_cast<int64_t>(sizeof(Member)) + kSlots * slot_bytes_);
    // Reserve the memory in advance. If /dev/shm were full, touching an unreserved page would kill
    // the process with SIGBUS.
    if (::posix_fallocate(object_.get_mapping_handle().handle, 0, bytes) != 0) {
      throw interprocess::interprocess_exception("too little shared memory");
    }
  } else {
    object_ = {interprocess::open_only, name.c_str(), interprocess::read_write};
  }
  region_ = {object_, interprocess::read_write};
  new (&member(rank)) Member{.process = ::getpid(),
                             .token = hash_bytes(unique_name()),
                             .token_address = &member(rank).token};
  if (struct flock lock = life_lock(rank);
      ::fcntl(object_.get_mapping_handle().handle, F_SETLK, &lock) != 0) {
    throw interprocess::interprocess_exception("shared memory cannot be locked");
  }
}

bool SharedSegment::is_alive(int rank) const {
  struct flock lock = life_lock(rank);
  return ::fcntl(object_.get_mapping_handle().handle, F_GETLK, &lock) != 0 ||
         lock.l_type != F_UNLCK;
}

bool SharedSegment::read(int rank, const void* address, std::span<char> into) const {
  const iovec local{into.data(), into.size()};
  const iovec remote{const_cast<void*>(address), into.size()};
  return ::process_vm_readv(member(rank).process, &local, 1, &remote, 1, 0) == std::ssize(into);
}

bool SharedSegment::can_read_all() const {
  for (int rank = 0; rank < size_; ++rank) {
    uint64_t found = 0;
    if (!read(rank, member(rank).token_address, {reinterpret_cast<char*>(&found), sizeof found}) ||
        found != member(rank).token)
      return false;
  }
  return true;
}

std::unique_ptr<SharedSegment> SharedSegment::connect(const Rendezvous& rendezvous) {
  c10d::Store& store = *rendezvous.store;
  const std::string name = store.compareSet("segment", "", text("zeroshard-", unique_name()));
  // Every member unlinks the segment, so that the name is removed even if the rank that created it
  // is killed.
  const auto unlink =
      c10::make_scope_exit([&] { interprocess::shared_memory_object::remove(name.c_str()); });
  std::unique_ptr<SharedSegment> segment;
  // The first member creates the segment, and then the others open it. A member on another host
  // cannot find the segment, and sets "unmapped" so that all members give up.
  for (const bool creates : {true, false}) {
    rendezvous.barrier(text("before mapping ", creates));
    try {
      if (creates == (rendezvous.rank == 0) && !store.check({"unmapped"})) {
        segment.reset(new SharedSegment(name, rendezvous.rank, rendezvous.size()));
      }
    } catch (const interprocess::interprocess_exception&) {
      store.set("unmapped", "");
    }
  }
  rendezvous.barrier("mapped");
  if (store.check({"unmapped"})) return nullptr;
  if (!segment->can_read_all()) store.set("unreadable", "");
  rendezvous.barrier("probed");
  segment->reads_in_place_ = !store.check({"unreadable"});
  return segment;
}

}  // namespace zeroshard
