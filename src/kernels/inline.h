#pragma once

// Annotations for arithmetic that the CPU and CUDA share.
#ifdef __CUDACC__
#define ZEROSHARD_INLINE __device__ __forceinline__
#define ZEROSHARD_UNROLL _Pragma("unroll")
#else
#define ZEROSHARD_INLINE __attribute__((always_inline)) inline
#define ZEROSHARD_UNROLL _Pragma("GCC unroll 16")
#endif

// Compiles a loop for AVX-512, for AVX2 and for the baseline instruction set. The loader picks one.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define ZEROSHARD_VECTOR_CLONES \
  __attribute__((target_clones("arch=x86-64-v4", "avx2", "default"), flatten))
#else
#define ZEROSHARD_VECTOR_CLONES
#endif
