#pragma once

// The arithmetic of random fills, written once for scalars (CUDA) and for SIMD vectors (CPU).
// It uses only operations that IEEE 754 rounds exactly, and is compiled without fused
// multiply-add, so every target gives the same bits.

#include <cstdint>

#include "kernels/inline.h"

namespace zeroshard {

/// Describes a random sequence whose values are `shift + scale * x`, where x is standard normal if
/// `normal` is set and otherwise uniform in [0, 1). `key` is the Philox key, which acts as the
/// seed.
struct RandomFill {
  uint64_t key = 0;
  bool normal = false;
  float shift = 0;
  float scale = 1;
};

/// Philox turns one counter into four random 32-bit words. The sequence is divided into tiles of 64
/// elements, each made from 16 counters: element e of tile t comes from word e / 16 of counter 16 *
/// t + e % 16. With this layout, SIMD code that processes consecutive counters writes each of the
/// four words with one contiguous store.
inline constexpr int kTileCounters = 16;
inline constexpr int kTileElements = 4 * kTileCounters;

/// The random number generator. `Lanes` supplies the scalar or SIMD types Bits and Real, and the
/// functions multiply, to_real, as_real, as_bits and sqrt.
template <typename Lanes>
struct Philox {
  using Bits = typename Lanes::Bits;
  using Real = typename Lanes::Real;

  template <typename T>
  struct Four {
    T a, b, c, d;
  };

  /// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). Replaces each of `kCount` counters with
  /// its random words. Each round depends on the one before, so a processor stays busy only if it
  /// works on several counters at once.
  template <int kCount>
  static ZEROSHARD_INLINE void scramble(Four<Bits>* counters, uint64_t key) {
    auto key_low = static_cast<uint32_t>(key);
    auto key_high = static_cast<uint32_t>(key >> 32);
    ZEROSHARD_UNROLL
    for (int round = 0; round < 10; ++round) {
      ZEROSHARD_UNROLL
      for (int i = 0; i < kCount; ++i) {
        Four<Bits>& counter = counters[i];
        Bits high_a, low_a, high_c, low_c;
        Lanes::multiply(counter.a, 0xD2511F53U, high_a, low_a);
        Lanes::multiply(counter.c, 0xCD9E8D57U, high_c, low_c);
        counter = {high_c ^ counter.b ^ key_low, low_c, high_a ^ counter.d ^ key_high, low_a};
      }
      key_low += 0x9E3779B9U;
      key_high += 0xBB67AE85U;
    }
  }

  static ZEROSHARD_INLINE Four<Bits> words(Four<Bits> counter, uint64_t key) {
    scramble<1>(&counter, key);
    return counter;
  }

  static ZEROSHARD_INLINE Real uniform(Bits word) { return Lanes::to_real(word >> 8) * 0x1p-24F; }

  /// Returns the Box-Muller radius sqrt(-2 ln u), where `word` selects u in [2^-32, 1]. The tails
  /// of the distribution therefore reach 6.66 standard deviations.
  static ZEROSHARD_INLINE Real radius(Bits word) {
    // Decompose u as 2^-halvings * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    constexpr uint32_t kSqrtHalf = 0x3F3504F3U;
    const Bits u = Lanes::as_bits(Lanes::to_real(word >> 1) + 0.5F) - kSqrtHalf;
    const Real halvings = Lanes::to_real(31U - ((u + (1U << 23)) >> 23) + 1U);
    const Real f = Lanes::as_real((u & 0x7FFFFFU) + kSqrtHalf) - 1.0F;
    // Compute ln(1 + f) = 2 atanh(s) from the power series of atanh.
    const Real s = f / (f + 2.0F);
    const Real s2 = s * s;
    const Real series = ((s2 * (4.0F / 7) + 4.0F / 5) * s2 + 4.0F / 3) * s2 + 4.0F;
    return Lanes::sqrt(halvings * 1.38629436F - s * series);
  }

  /// Turns two random words into two standard normal values with the Box-Muller transform. The
  /// angle is drawn from (-pi/2, pi/2), where the polynomials are accurate. One more random bit
  /// flips the sign of the cosine, to cover the other half of the circle.
  static ZEROSHARD_INLINE void normal_pair(Bits length, Bits angle, Real& first, Real& second) {
    const Real x = (Lanes::to_real(angle >> 8) - 8388607.5F) * (3.14159265F * 0x1p-24F);
    const Real x2 = x * x;
    Real sine = x2 * (-1.0F / 39916800) + 1.0F / 362880;
    sine = (((sine * x2 - 1.0F / 5040) * x2 + 1.0F / 120) * x2 - 1.0F / 6) * x2 + 1.0F;
    Real cosine = x2 * (-1.0F / 3628800) + 1.0F / 40320;
    cosine = (((cosine * x2 - 1.0F / 720) * x2 + 1.0F / 24) * x2 - 0.5F) * x2 + 1.0F;
    const Real r = radius(length);
    first = r * (sine * x);
    second = Lanes::as_real(Lanes::as_bits(r * cosine) ^ (angle << 31));
  }

  static ZEROSHARD_INLINE Four<Real> values(const RandomFill& fill, Four<Bits> word) {
    Four<Real> x;
    if (fill.normal) {
      normal_pair(word.a, word.b, x.a, x.b);
      normal_pair(word.c, word.d, x.c, x.d);
    } else {
      x = {uniform(word.a), uniform(word.b), uniform(word.c), uniform(word.d)};
    }
    return {x.a * fill.scale + fill.shift, x.b * fill.scale + fill.shift,
            x.c * fill.scale + fill.shift, x.d * fill.scale + fill.shift};
  }

  /// Returns the counters `first + lane`. `first` must be a multiple of the number of lanes, so
  /// that adding `lane` never carries into the counter's high 32 bits.
  static ZEROSHARD_INLINE Four<Bits> counter_at(uint64_t first, Bits lane) {
    const Bits zero{};
    return {lane + static_cast<uint32_t>(first), zero + static_cast<uint32_t>(first >> 32), zero,
            zero};
  }
};

}  // namespace zeroshard
