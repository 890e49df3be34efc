#pragma once

// A device address lies in a range that the host can neither read nor write. The data lives in a
// shadow, which only launches reach. Pinned memory has a shadow too, so that it can be closed to
// the host while a copy is in flight.

#include <map>
#include <memory>
#include <optional>
#include <unordered_set>
#include <vector>

#include "base/ranges.h"
#include "simulator/streams.h"

namespace zeroshard::simulator {

enum class Use : uint8_t { kRead, kWrite };

/// A launch's use of some bytes of a block.
struct Access {
  bool is_before(const Clock& clock) const { return number <= clock.at(stream); }
  std::string describe() const;

  std::string name;
  c10::Stream stream;
  int64_t number;  // Of the launch on its stream.
  Range bytes;
  Use use;
};

/// One allocation of device memory or pinned memory.
struct Block {
  bool is_pinned() const { return !owner; }
  /// Names the tensor that the block was allocated for.
  std::string describe() const;

  char* address;
  int64_t bytes;
  std::shared_ptr<char> shadow;
  std::optional<c10::Stream> owner;  // The stream to whose pool device memory returns.
  std::string tensor;
  std::vector<Access> accesses;                // Those that the host may not have waited for.
  std::unordered_set<c10::Stream> recorded{};  // By recordStream.
};

// Callers of the next two hold the state mutex.

/// The live blocks, by address.
std::map<const char*, Block>& blocks();
Block* find_block(const void* address);

bool is_pinned(const void* address);

/// Checks that `launch` is ordered after every use of these bytes that conflicts with it, and
/// returns their shadow.
std::shared_ptr<char> access(const Launch& launch, const void* address, int64_t bytes, Use use);

/// Gives back the memory that was waiting for launches which the host has now waited for.
void release_memory(const Clock& host);

}  // namespace zeroshard::simulator
