#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/encoding_math.h"

// Both tensors of each call are contiguous vectors on one device. The values begin at the start of
// a unit, and only the last unit may be incomplete.

namespace zeroshard {

/// Encodes fp32 values on the host.
void encode(const Encoding& encoding, const at::Tensor& values, const at::Tensor& bytes);

/// Fills `out`, which may have any floating-point dtype. A GPU decodes no moments.
void decode(const Encoding& encoding, const at::Tensor& bytes, const at::Tensor& out);

/// Returns a checksum of fp32 values on the host, which are a tensor's elements from `first` on.
/// The checksums of a tensor's parts add up to that of the tensor, however it is divided. The
/// values are rounded to bf16 first, so that the checksum is the same in fp32 and in bf16.
uint64_t additive_checksum(const at::Tensor& values, int64_t first);

}  // namespace zeroshard
