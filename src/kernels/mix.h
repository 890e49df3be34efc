#pragma once

#include <cstdint>

#include "kernels/inline.h"

namespace zeroshard {

/// Turns a counter into bits that look random. This is MurmurHash3's finalizer, which is cheap
/// enough to run for every element inside a kernel.
ZEROSHARD_INLINE uint32_t mix_bits(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85EBCA6BU;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35U;
  return bits ^ bits >> 16;
}

}  // namespace zeroshard
