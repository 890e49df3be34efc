#pragma once

// The arithmetic of RoPE and SwiGLU, which the CPU and CUDA share. Each result is computed in fp32
// or wider, and is rounded once.

#include "kernels/float_types.h"
#include "kernels/scalar_lanes.h"

namespace zeroshard {

/// The raw arguments of RoPE. `in` and `out` have the shape [rows, heads, 2, half], and row r is at
/// position r % positions. The two tables have the shape [positions, half].
struct RopeBuffers {
  c10::ScalarType dtype;
  int64_t rows, positions, heads, half;
  float direction;  // 1, or -1 to rotate backwards.
  const float* cosine;
  const float* sine;
  const void* in;
  void* out;
};

/// The raw arguments of SwiGLU. Forward writes `out`. Backward reads `to_out`, and writes the
/// gradients `to_gate` and `to_up`. The other pass's pointers are null.
struct SwigluBuffers {
  c10::ScalarType dtype;
  int64_t count;
  const void* gate;
  const void* up;
  void* out = nullptr;
  const void* to_out = nullptr;
  void* to_gate = nullptr;
  void* to_up = nullptr;
};

/// Rotates the point (x, y) about the origin. The results may replace the inputs.
template <typename T>
ZEROSHARD_INLINE void rotate_pair(const T& x, const T& y, float cosine, float sine, T& new_x,
                                  T& new_y) {
  const RealOf<T> old_x = widen(x);
  const RealOf<T> old_y = widen(y);
  round_into(new_x, old_x * cosine - old_y * sine);
  round_into(new_y, old_y * cosine + old_x * sine);
}

/// e^x for x <= 0, to within two units in the last place. It is 0 below -87, where the result
/// would be denormal. A compiler can vectorize this code, whereas it cannot vectorize std::exp.
ZEROSHARD_INLINE float exp_of_negative(float x) {
  const bool in_range = x > -87.0F;
  const float clamped = in_range ? x : -87.0F;
  // Write x as r - halvings * ln 2, with |r| <= ln 2 / 2. The first part of ln 2 has so few bits
  // that its product is exact.
  const auto halvings = static_cast<int32_t>(0.5F - clamped * 1.44269504F);
  const auto times = static_cast<float>(halvings);
  const float r = (clamped + times * 0.693359375F) - times * 2.12194440e-4F;
  // The series of e^r, in pairs of terms that a processor can compute side by side.
  const float r2 = r * r;
  const float high = (r * (1.0F / 5040) + 1.0F / 720) * r2 + (r * (1.0F / 120) + 1.0F / 24);
  const float series = high * (r2 * r2) + (r * (1.0F / 6) + 0.5F) * r2 + r + 1.0F;
  const float power = ScalarLanes::as_real(static_cast<uint32_t>(127 - halvings) << 23);
  return in_range ? series * power : 0.0F;
}
ZEROSHARD_INLINE double exp_of_negative(double x) { return std::exp(x); }

template <typename Real>
ZEROSHARD_INLINE Real logistic(Real x) {
  const Real small = exp_of_negative(x < 0 ? x : -x);
  return (x < 0 ? small : Real(1)) / (Real(1) + small);
}

template <typename Real>
ZEROSHARD_INLINE Real swiglu_value(Real gate, Real up) {
  return gate * logistic(gate) * up;
}

/// Stores the gradients of `gate` and `up`, given the gradient of the result.
template <typename T>
ZEROSHARD_INLINE void swiglu_slopes(RealOf<T> gate, RealOf<T> up, RealOf<T> to_out, T& to_gate,
                                    T& to_up) {
  const RealOf<T> open = logistic(gate);
  const RealOf<T> passed = to_out * open;
  round_into(to_gate, passed * up * (1 + gate * (1 - open)));
  round_into(to_up, passed * gate);
}

}  // namespace zeroshard
