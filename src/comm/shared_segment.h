#pragma once

#include <atomic>

#include <boost/interprocess/mapped_region.hpp>
#include <boost/interprocess/shared_memory_object.hpp>
#include <boost/interprocess/sync/interprocess_semaphore.hpp>

#include "comm/backends.h"

namespace zeroshard {

/// A block of shared memory that all members of a group map. Each member has a ring of slots that
/// only that member writes. The segment is unlinked once all members have mapped it, so it leaves
/// nothing in /dev/shm however the processes end.
class SharedSegment {
 public:
  static constexpr int kSlots = 8;

  /// One member's progress, which the other members read.
  struct alignas(128) Member {
    // The number of rounds for which the member has written its slot.
    std::atomic<int64_t> posted = 0;
    // The number of rounds for which the member has read the other members' slots.
    std::atomic<int64_t> consumed = 0;
    // While `asleep` is set, a peer that makes progress posts `bell` to wake the member.
    std::atomic<bool> asleep = false;
    boost::interprocess::interprocess_semaphore bell{0};
    // For each slot, the signature of the collective whose data the slot holds.
    std::array<uint64_t, kSlots> signatures{};
    // The member's process, and a random number with its address in that process. A peer that finds
    // the number at that address knows that it can read the member's memory.
    pid_t process = 0;
    uint64_t token = 0;
    const void* token_address = nullptr;
  };

  /// Creates and maps the segment. All members must call this. Returns null on every member if any
  /// member cannot map the segment.
  static std::unique_ptr<SharedSegment> connect(const Rendezvous& rendezvous);

  int64_t slot_bytes() const { return slot_bytes_; }
  Member& member(int rank) const { return static_cast<Member*>(region_.get_address())[rank]; }
  char* slot(int rank, int64_t round) const {
    return reinterpret_cast<char*>(&member(size_)) + (rank * kSlots + round % kSlots) * slot_bytes_;
  }
  /// Returns true if another member's process still exists.
  bool is_alive(int rank) const;

  /// Whether every member may read every other member's own memory. Linux allows that where one
  /// process may debug the other, which Yama's ptrace_scope and some containers forbid.
  bool reads_in_place() const { return reads_in_place_; }
  /// Copies bytes from `address` in another member's process. Returns false if that fails.
  bool read(int rank, const void* address, std::span<char> into) const;

 private:
  SharedSegment(const std::string& name, int rank, int size);
  bool can_read_all() const;

  int size_;
  int64_t slot_bytes_;
  bool reads_in_place_ = false;
  boost::interprocess::shared_memory_object object_;
  boost::interprocess::mapped_region region_;
};

}  // namespace zeroshard
