#include "kernels/update.h"

#include <array>
#include <numeric>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "base/ranges.h"
#include "kernels/cuda.h"

// Compile the loops for AVX2 and for the baseline instruction set. The loops are limited by memory
// bandwidth, so wider vectors would not be faster.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define ZEROSHARD_VECTOR_CLONES __attribute__((target_clones("avx2", "default"), flatten))
#else
#define ZEROSHARD_VECTOR_CLONES
#endif

namespace zeroshard {
namespace {

constexpr int64_t kGrain = 1 << 15;

template <UpdateRule::Kind kKind, typename Weight, typename Gradient, typename Rounded>
struct HostUpdate {
  // `rule` and `data` are passed by value, so that the compiler knows that the loop's stores cannot
  // change them.
  ZEROSHARD_VECTOR_CLONES static void loop(const UpdateRule rule, const UpdateBuffers data,
                                           int64_t begin, int64_t end) {
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) {
      update_element<kKind, Weight, Gradient, Rounded>(rule, data, i);
    }
  }

  static void run(const UpdateRule& rule, const UpdateBuffers& data) {
    at::parallel_for(0, data.count, kGrain,
                     [&](int64_t begin, int64_t end) { loop(rule, data, begin, end); });
  }
};

template <typename T>
ZEROSHARD_VECTOR_CLONES double block_squares(const T* values, int64_t count) {
  std::array<double, 16> sums{};
  int64_t i = 0;
  for (; i + std::ssize(sums) <= count; i += std::ssize(sums)) {
    for (size_t lane = 0; lane < sums.size(); ++lane) {
      const auto value = static_cast<double>(values[i + lane]);
      sums[lane] += value * value;
    }
  }
  for (; i < count; ++i) sums[0] += static_cast<double>(values[i]) * static_cast<double>(values[i]);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// Sums the squares in blocks of a fixed size, so that the rounding does not depend on the number of
// threads.
template <typename T>
double host_squares(const T* values, int64_t count) {
  std::vector<double> sums(ceil_div(count, kGrain));
  at::parallel_for(0, std::ssize(sums), 1, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) {
      sums[b] = block_squares(values + b * kGrain, std::min(kGrain, count - b * kGrain));
    }
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void* address(const at::Tensor& tensor) { return tensor.defined() ? tensor.data_ptr() : nullptr; }

}  // namespace

void fused_update(const UpdateRule& rule, const UpdateTensors& tensors) {
  const at::Tensor& weight = tensors.weight;
  if (weight.numel() == 0) return;
  const at::ScalarType narrow =
      (tensors.rounded.defined() ? tensors.rounded : weight).scalar_type();
  const at::Tensor gradient = tensors.gradient.scalar_type() == narrow
                                  ? tensors.gradient
                                  : tensors.gradient.to(weight.scalar_type());
  const UpdateBuffers data{.count = weight.numel(),
                           .weight_dtype = weight.scalar_type(),
                           .gradient_dtype = gradient.scalar_type(),
                           .rounded_dtype = narrow,
                           .weight = weight.data_ptr(),
                           .gradient = gradient.data_ptr(),
                           .first = address(tensors.first),
                           .second = address(tensors.second),
                           .rounded = address(tensors.rounded)};
  if (weight.is_cpu()) {
    UpdateDispatch<HostUpdate>::run(rule, data);
  } else {
    cuda::library().update(rule, data, weight.device());
  }
}

at::Tensor sum_of_squares(const std::vector<at::Tensor>& vectors) {
  if (!vectors.empty() && !vectors.front().is_cpu()) {
    const bool wide = std::ranges::any_of(
        vectors, [](const at::Tensor& vector) { return vector.scalar_type() == at::kDouble; });
    const auto norms = at::_foreach_norm(vectors, 2, wide ? at::kDouble : at::kFloat);
    return at::stack(norms).to(at::kDouble).square().sum();
  }
  double sum = 0;
  for (const at::Tensor& vector : vectors) {
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, vector.scalar_type(), "squares", [&] {
      sum += host_squares(vector.const_data_ptr<scalar_t>(), vector.numel());
    });
  }
  return at::scalar_tensor(sum, at::kDouble);
}

}  // namespace zeroshard
