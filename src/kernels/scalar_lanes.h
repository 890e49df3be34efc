#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/inline.h"

namespace zeroshard {

/// The scalar `Lanes` type for `Philox`. CUDA threads use it, and so do processors for which the
/// library has no SIMD implementation.
struct ScalarLanes {
  using Bits = uint32_t;
  using Real = float;

  static ZEROSHARD_INLINE void multiply(Bits x, uint32_t factor, Bits& high, Bits& low) {
    const uint64_t product = uint64_t{x} * factor;
    high = static_cast<Bits>(product >> 32);
    low = static_cast<Bits>(product);
  }
  static ZEROSHARD_INLINE Real to_real(Bits x) {
    return static_cast<Real>(static_cast<int32_t>(x));
  }
  static ZEROSHARD_INLINE Real as_real(Bits x) { return reinterpret<Real>(x); }
  static ZEROSHARD_INLINE Bits as_bits(Real x) { return reinterpret<Bits>(x); }
  static ZEROSHARD_INLINE Real sqrt(Real x) { return sqrtf(x); }

 private:
  template <typename To, typename From>
  static ZEROSHARD_INLINE To reinterpret(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
  }
};

}  // namespace zeroshard
