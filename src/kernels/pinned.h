#pragma once

#include <ATen/ops/from_blob.h>

#include "device/memory.h"
#include "kernels/cuda.h"

namespace zeroshard {

/// Like `allocate_pinned`, for a vector that is kept from step to step. LibTorch would round the
/// size up to a power of two, and never give the memory back, so this comes straight from CUDA.
/// Freeing the vector waits for the GPU.
inline at::Tensor allocate_lasting_pinned(int64_t numel, at::ScalarType dtype, at::Device device) {
  if (device.is_cpu() || numel == 0) return allocate(numel, dtype, at::kCPU);
  const auto bytes = numel * static_cast<int64_t>(at::elementSize(dtype));
  return at::from_blob(
      cuda::library().allocate_host(bytes, device), {numel},
      [device](void* address) { cuda::library().free_host(address, device); },
      at::TensorOptions(dtype));
}

}  // namespace zeroshard
