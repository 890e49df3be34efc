#pragma once

// Annotations for arithmetic that the CPU and CUDA share.
#ifdef __CUDACC__
#define ZEROSHARD_INLINE __device__ __forceinline__
#define ZEROSHARD_UNROLL _Pragma("unroll")
#else
#define ZEROSHARD_INLINE __attribute__((always_inline)) inline
#define ZEROSHARD_UNROLL _Pragma("GCC unroll 16")
#endif
