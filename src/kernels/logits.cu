#include <cfloat>
#include <cub/block/block_reduce.cuh>

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "kernels/cuda.h"

namespace zeroshard::cuda {
namespace {

// Each thread block processes one row of logits.
constexpr int kRowThreads = 256;

/// A run of adjacent values, aligned so that one instruction can load them all.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  static constexpr int kSize = kCount;
  T values[kCount];
};

/// A running sum of exp(x - largest). `largest` starts at -FLT_MAX and not at -infinity, so that
/// merging two empty sums does not produce NaN.
struct ExpSum {
  float largest = -FLT_MAX;
  float sum = 0;
};

struct Merge {
  __device__ ExpSum operator()(const ExpSum& a, const ExpSum& b) const {
    const float largest = fmaxf(a.largest, b.largest);
    return {largest, a.sum * expf(a.largest - largest) + b.sum * expf(b.largest - largest)};
  }
};

template <typename P>
__global__ void log_sum_exp_kernel(const P* logits, int64_t packs, float* out) {
  ExpSum own;
  for (int64_t i = threadIdx.x; i < packs; i += kRowThreads) {
    const P pack = logits[blockIdx.x * packs + i];
    float largest = own.largest;
    for (const float value : pack.values) largest = fmaxf(largest, value);
    own = {largest, own.sum * expf(own.largest - largest)};
    for (const float value : pack.values) own.sum += expf(value - largest);
  }
  const ExpSum all = cub::BlockReduce<ExpSum, kRowThreads>().Reduce(own, Merge());
  if (threadIdx.x == 0) out[blockIdx.x] = all.largest + logf(all.sum);
}

template <typename P>
__global__ void gradient_kernel(const P* __restrict__ logits, int64_t packs, LogitTerms terms,
                                P* __restrict__ out) {
  const int64_t row = blockIdx.x;
  const float total = terms.total[row];
  const float to_total = terms.to_total[row];
  const float to_target = terms.to_target[row];
  const int64_t target = terms.target[row];
  for (int64_t i = threadIdx.x; i < packs; i += kRowThreads) {
    P pack = logits[row * packs + i];
    for (int j = 0; j < P::kSize; ++j) {
      pack.values[j] = expf(static_cast<float>(pack.values[j]) - total) * to_total +
                       (i * P::kSize + j == target ? to_target : 0);
    }
    out[row * packs + i] = pack;
  }
}

/// Calls `launch` with the logits viewed as packs, and the number of packs in a row. A pack has 16
/// bytes if the row length and the alignment allow that, and otherwise one value.
template <typename Launch>
void with_packs(const Logits& logits, const Launch& launch) {
  if (logits.rows == 0) return;
  const c10::cuda::CUDAGuard guard(logits.device);
  const auto with_type = [&]<typename T>(T /*zero*/) {
    using Wide = Pack<T, 16 / sizeof(T)>;
    if (logits.columns % Wide::kSize == 0 && reinterpret_cast<uintptr_t>(logits.data) % 16 == 0) {
      launch(static_cast<const Wide*>(logits.data), logits.columns / Wide::kSize);
    } else {
      launch(static_cast<const Pack<T, 1>*>(logits.data), logits.columns);
    }
  };
  if (logits.dtype == c10::kBFloat16) {
    with_type(c10::BFloat16());
  } else if (logits.dtype == c10::kHalf) {
    with_type(c10::Half());
  } else {
    with_type(float());
  }
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace

void row_log_sum_exp(const Logits& logits, float* out) {
  with_packs(logits, [&](const auto* data, int64_t packs) {
    log_sum_exp_kernel<<<logits.rows, kRowThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(
        data, packs, out);
  });
}

void logit_gradient(const Logits& logits, const LogitTerms& terms, void* out) {
  with_packs(logits, [&]<typename P>(const P* data, int64_t packs) {
    gradient_kernel<<<logits.rows, kRowThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(
        data, packs, terms, static_cast<P*>(out));
  });
}

}  // namespace zeroshard::cuda
