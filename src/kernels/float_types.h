#pragma once

#include <cstring>
#include <type_traits>

#include <c10/core/ScalarType.h>

#include "kernels/inline.h"

namespace zeroshard {

/// The type in which a kernel computes with values of type `T`.
template <typename T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T>
ZEROSHARD_INLINE RealOf<T> widen(const T& value) {
  return value;
}

/// Stores `value`, rounded to the nearest `T`.
template <typename T>
ZEROSHARD_INLINE void round_into(T& place, RealOf<T> value) {
  place = value;
}

#ifndef __CUDACC__
// These give the same bits as c10's conversions, which keep GCC from vectorizing a loop.
ZEROSHARD_INLINE float widen(const c10::BFloat16& value) {
  const uint32_t bits = uint32_t{value.x} << 16;
  float wide = 0;
  std::memcpy(&wide, &bits, sizeof wide);
  return wide;
}

ZEROSHARD_INLINE void round_into(c10::BFloat16& place, float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  const bool is_nan = static_cast<int32_t>(bits & 0x7FFFFFFFU) > 0x7F800000;
  const uint32_t rounded = bits + 0x7FFFU + (bits >> 16 & 1U);
  place.x = static_cast<uint16_t>((is_nan ? 0x7FC00000U : rounded) >> 16);
}
#endif

/// Calls `visit` with a zero of the floating-point type that `dtype` names.
template <typename Visit>
void with_float_type(c10::ScalarType dtype, const Visit& visit) {
  if (dtype == c10::kBFloat16) return visit(c10::BFloat16());
  if (dtype == c10::kHalf) return visit(c10::Half());
  if (dtype == c10::kDouble) return visit(double());
  TORCH_CHECK(dtype == c10::kFloat, "zeroshard's kernels do not support ", dtype);
  visit(float());
}

}  // namespace zeroshard
