#pragma once

// New device memory is filled with a pattern that is a NaN in every floating type, and that no
// arithmetic produces. Copies and gathers may carry the pattern along, as they carry padding. To
// compute with the pattern, or to bring it to the host, is a fault.

#include <cstdint>
#include <span>

#include <ATen/core/Tensor.h>

#include "simulator/streams.h"

namespace zeroshard::simulator {

void mark_uninitialized(std::span<char> bytes);
/// Whether any of the words that fill `bytes` is the pattern. A word has 2, 4 or 8 bytes.
bool has_uninitialized_word(std::span<const char> bytes, size_t word);

/// `shadow` is the host's view of a device tensor that `launch` reads.
void require_initialized(const Launch& launch, const at::Tensor& shadow);

}  // namespace zeroshard::simulator
