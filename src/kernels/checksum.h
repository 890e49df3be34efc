#pragma once

#include <cstdint>
#include <string_view>

#include "base/hash.h"

namespace zeroshard {

uint64_t hash_bytes_avx2(const char* bytes, size_t count);

/// Returns the same value as `hash_bytes`, but faster for long inputs. xxHash picks its
/// instructions at compile time, so this calls a copy compiled for AVX2, which is three times as
/// fast, if the processor supports it.
inline uint64_t checksum_block(std::string_view bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return hash_bytes_avx2(bytes.data(), bytes.size());
#endif
  return hash_bytes(bytes);
}

}  // namespace zeroshard
