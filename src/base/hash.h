#pragma once

#include <cstdint>
#include <string_view>

#include <xxhash.h>

namespace zeroshard {

/// XXH3, which is the same on every platform: checkpoints store it and ranks compare it.
inline uint64_t hash_bytes(std::string_view bytes, uint64_t seed = 0) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace zeroshard
