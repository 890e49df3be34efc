#pragma once

#include <atomic>

#include <boost/interprocess/mapped_region.hpp>
#include <boost/interprocess/shared_memory_object.hpp>
#include <boost/interprocess/sync/interprocess_semaphore.hpp>

#include "comm/backends.h"

namespace zeroshard {

/// Memory that the members of a group share. Each has a ring of slots that it alone writes. The
/// segment has no name once all have mapped it, so nothing is left however they end.
class SharedSegment {
 public:
  static constexpr int kSlots = 8;

  struct alignas(128) Member {
    std::atomic<int64_t> posted = 0;    // Rounds for which it has filled its slot.
    std::atomic<int64_t> consumed = 0;  // Rounds for which it has read the others' slots.
    std::atomic<bool> asleep = false;
    boost::interprocess::interprocess_semaphore bell{0};
    std::array<uint64_t, kSlots> signatures{};
  };

  /// Collective. Null on every member if any of them cannot map it.
  static std::unique_ptr<SharedSegment> connect(const Rendezvous& rendezvous);

  int64_t slot_bytes() const { return slot_bytes_; }
  Member& member(int rank) const { return static_cast<Member*>(region_.get_address())[rank]; }
  char* slot(int rank, int64_t round) const {
    return reinterpret_cast<char*>(&member(size_)) + (rank * kSlots + round % kSlots) * slot_bytes_;
  }
  /// Whether another member's process still exists.
  bool is_alive(int rank) const;

 private:
  SharedSegment(const std::string& name, int rank, int size);

  int size_;
  int64_t slot_bytes_;
  boost::interprocess::shared_memory_object object_;
  boost::interprocess::mapped_region region_;
};

}  // namespace zeroshard
