#include <cfloat>
#include <cub/block/block_reduce.cuh>

#include "kernels/cuda.h"
#include "kernels/device_code.h"

namespace zeroshard::cuda {
namespace {

// Each thread block processes one row of logits.
constexpr int kRowThreads = 256;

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

/// Calls `launch` with the logits viewed as packs, and the number of packs in a row.
template <typename Launch>
void with_packs(const Logits& logits, const Launch& launch) {
  if (logits.rows == 0) return;
  const c10::cuda::CUDAGuard guard(logits.device);
  const auto with_type = [&]<typename T>(T /*zero*/) {
    with_pack<T>(logits.columns, {logits.data}, [&]<typename P>(P /*zero*/) {
      launch(static_cast<const P*>(logits.data), logits.columns / P::kSize);
    });
  };
  if (logits.dtype == c10::kBFloat16) {
    with_type(c10::BFloat16());
  } else if (logits.dtype == c10::kHalf) {
    with_type(c10::Half());
  } else {
    with_type(float());
  }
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
