#pragma once

// New device memory is filled with a pattern that is a NaN in every floating type, and that no
// arithmetic produces. Copies and gathers may carry the pattern along, as they carry padding. To
// compute with the pattern, or to bring it to the host, is a fault.

#include <cstdint>
#include <span>

#include <ATen/core/Tensor.h>

#include "simulator/streams.h"

namespace zeroshard::simulator {

inline constexpr uint64_t kUninitialized = 0xFFF5'FFF5'FFF5'FFF5;

void mark_uninitialized(std::span<char> bytes);

/// Whether any of the words that fill `bytes` is the pattern. A word has 2, 4 or 8 bytes.
C10_ALWAYS_INLINE bool has_uninitialized_word(std::span<const char> bytes, size_t word) {
  const auto holds = [bytes]<typename Word>(Word pattern) {
    // With no early exit, so that the compiler vectorizes the loop.
    Word matches = 0;
    for (size_t i = 0; i < bytes.size() / sizeof(Word); ++i)
      matches |= static_cast<Word>(reinterpret_cast<const Word*>(bytes.data())[i] == pattern);
    return matches != 0;
  };
  return word == 2   ? holds(static_cast<uint16_t>(kUninitialized))
         : word == 4 ? holds(static_cast<uint32_t>(kUninitialized))
                     : holds(kUninitialized);
}

/// `shadow` is the host's view of a device tensor that `launch` reads.
void require_initialized(const Launch& launch, const at::Tensor& shadow);

}  // namespace zeroshard::simulator
