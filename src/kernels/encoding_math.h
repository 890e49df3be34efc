#pragma once

// The CPU and CUDA share this code, which keeps values in 4 or 8 bits. The values are divided into
// blocks. A block's scale is its largest magnitude, and each value is kept as a code for its ratio
// to that scale. The largest value of a block has a ratio of exactly 1 or -1, so decoding a block
// and encoding it again changes nothing.

#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/ranges.h"
#include "kernels/inline.h"

namespace zeroshard {

/// Encoded values are an array of *units*. A unit holds `stride` scales in fp32, followed by the
/// codes of `block * stride` consecutive values. Value i of a unit has the scale i % stride, so
/// with a stride of 1 a unit is one block.
struct Encoding {
  enum class Kind : uint8_t {
    kNf4,           // QLoRA's 16 levels, two codes to a byte, with the first in the high half.
    kInt8,          // 255 evenly spaced levels.
    kFirstMoment,   // Signed. The square root of the ratio is evenly spaced.
    kSecondMoment,  // Not negative. The fourth root of the ratio is evenly spaced.
    // The codes of published models. A value is its code's level times the scale.
    kFp8,  // E4M3.
    kFp4,  // E2M1, two codes to a byte as for NF4.
  };

  static constexpr bool is_packed(Kind kind) { return kind == Kind::kNf4 || kind == Kind::kFp4; }
  static constexpr bool is_published(Kind kind) { return kind == Kind::kFp8 || kind == Kind::kFp4; }

  int64_t unit() const { return block * stride; }
  int64_t unit_bytes() const {
    return 4 * stride + round_up(is_packed(kind) ? unit() / 2 : unit(), 4);
  }
  int64_t bytes_for(int64_t numel) const { return ceil_div(numel, unit()) * unit_bytes(); }
  bool operator==(const Encoding&) const = default;

  Kind kind;
  int64_t block;
  int64_t stride = 1;
};

/// The block of NF4, as in bitsandbytes, and that of Adam's moments.
inline constexpr int64_t kNf4Block = 64;
inline constexpr int kMomentBlock = 256;
inline constexpr int kMomentUnitBytes = 4 + kMomentBlock;
/// A smaller parameter, such as a bias, keeps ordinary moments, as in bitsandbytes.
inline constexpr int64_t kSmallestWith8bitMoments = 4096;

/// The levels are quantiles of a normal distribution, with the digits that bitsandbytes uses.
ZEROSHARD_INLINE float nf4_level(int code) {
  static constexpr float kLevels[] = {-1.0F,        -0.6961928F,  -0.52507305F,  -0.3949175F,
                                      -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
                                      0.0795803F,   0.1609302F,   0.2461123F,    0.33791524F,
                                      0.44070983F,  0.562617F,    0.72295684F,   1.0F};
  return kLevels[code];
}

/// The bits of |value|. These are ordered as the magnitudes are, with NaN above all others, so a
/// block that holds a NaN gets NaN as its scale.
ZEROSHARD_INLINE int32_t magnitude_bits(float value) {
  int32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits & 0x7FFFFFFF;
}

ZEROSHARD_INLINE float from_magnitude_bits(int32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

/// The level of a small floating-point code, which has a sign, an exponent and a mantissa.
template <int kExponentBits, int kMantissaBits>
ZEROSHARD_INLINE float float_level(int code) {
  constexpr int kSign = 1 << (kExponentBits + kMantissaBits);
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  constexpr float kSmallest = 2.0F / (1 << (kBias + kMantissaBits));
  const int magnitude = code & (kSign - 1);
  const float level =
      magnitude < 1 << kMantissaBits
          ? static_cast<float>(magnitude) * kSmallest
          : from_magnitude_bits((magnitude << (23 - kMantissaBits)) + ((127 - kBias) << 23));
  return (code & kSign) != 0 ? -level : level;
}

template <Encoding::Kind kKind>
ZEROSHARD_INLINE float decode_value(uint8_t code, float scale) {
  if constexpr (kKind == Encoding::Kind::kNf4) {
    return nf4_level(code) * scale;
  } else if constexpr (kKind == Encoding::Kind::kFp8) {
    return float_level<4, 3>(code) * scale;
  } else if constexpr (kKind == Encoding::Kind::kFp4) {
    return float_level<2, 1>(code) * scale;
  } else if constexpr (kKind == Encoding::Kind::kSecondMoment) {
    const float root = static_cast<float>(code) / 255;
    return root * root * (root * root) * scale;
  } else {
    const float level = static_cast<float>(static_cast<int8_t>(code)) / 127;
    return (kKind == Encoding::Kind::kInt8 ? level : level * std::fabs(level)) * scale;
  }
}

/// `offset` is in [0, 1), and is added before rounding down. With 0.5, the code is the nearest one.
/// With a random number, the code is right on average. NF4 always takes the nearest code.
template <Encoding::Kind kKind>
ZEROSHARD_INLINE uint8_t encode_value(float value, float scale, float offset) {
  // The reciprocal of a smaller scale could overflow. Such a block is kept as zeros.
  constexpr float kSmallestScale = 1e-30F;
  const float inverse = scale > kSmallestScale ? 1 / scale : 0;
  const float ratio = value * inverse;
  if constexpr (kKind == Encoding::Kind::kNf4) {
    int code = 0;
    ZEROSHARD_UNROLL
    for (int i = 0; i < 15; ++i) code += (nf4_level(i) + nf4_level(i + 1)) / 2 < ratio ? 1 : 0;
    return static_cast<uint8_t>(code);
  } else {
    constexpr bool kIsSecond = kKind == Encoding::Kind::kSecondMoment;
    constexpr float kTop = kIsSecond ? 255 : 127;
    float root = std::fabs(ratio);
    if constexpr (kKind != Encoding::Kind::kInt8) root = std::sqrt(root);
    if constexpr (kIsSecond) root = std::sqrt(root);
    const float steps = root * kTop + offset;
    // The largest value must get the top code, whatever the rounding errors above.
    const int code = static_cast<int>(steps < kTop && root < 0.99999F ? steps : kTop);
    // Adam divides by the second moment, so a positive one must never become zero.
    if constexpr (kIsSecond) return static_cast<uint8_t>(code == 0 && value > 0 ? 1 : code);
    return static_cast<uint8_t>(value < 0 ? -code : code);
  }
}

/// The raw form of the arguments of `decode`.
struct EncodedValues {
  const uint8_t* bytes;
  int64_t count;
  Encoding::Kind kind;
  int64_t unit, stride, unit_bytes;
};

}  // namespace zeroshard
