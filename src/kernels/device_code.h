#pragma once

// What the .cu files share.

#include <algorithm>
#include <cstdint>

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

namespace zeroshard::cuda {

inline constexpr int kThreads = 256;

/// The grid of a kernel whose threads stride over `items`.
inline unsigned blocks_for(int64_t items) {
  return static_cast<unsigned>(std::min<int64_t>((items + kThreads - 1) / kThreads, 1 << 16));
}
inline __device__ int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
inline __device__ int64_t thread_count() { return int64_t{gridDim.x} * blockDim.x; }

/// A run of adjacent values, aligned so that one instruction can load up to 16 bytes of them.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  static constexpr int kSize = kCount;
  T values[kCount];
};

/// Calls `launch` with a pack of `T`. The pack has 16 bytes if `run` values make whole packs and
/// all the addresses are aligned for that, and otherwise one value.
template <typename T, typename Launch>
void with_pack(int64_t run, std::initializer_list<const void*> addresses, const Launch& launch) {
  using Wide = Pack<T, 16 / sizeof(T)>;
  bool fits = run % Wide::kSize == 0;
  for (const void* address : addresses)
    fits = fits && reinterpret_cast<uintptr_t>(address) % 16 == 0;
  if (fits) {
    launch(Wide());
  } else {
    launch(Pack<T, 1>());
  }
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace zeroshard::cuda
