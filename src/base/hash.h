#pragma once

#include <cstdint>
#include <string_view>

#include <xxhash.h>

namespace zeroshard {

/// Hashes bytes with XXH3. The result must be the same on every platform, because checkpoints store
/// these hashes and ranks compare them.
inline uint64_t hash_bytes(std::string_view bytes, uint64_t seed = 0) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace zeroshard
