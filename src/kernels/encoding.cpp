#include "kernels/encoding.h"

#include <atomic>
#include <vector>

#include <ATen/Parallel.h>

#include "kernels/cuda.h"
#include "kernels/float_types.h"
#include "kernels/mix.h"

namespace zeroshard {
namespace {

using Kind = Encoding::Kind;
constexpr int64_t kGrainElements = 1 << 15;

template <typename Visit>
void with_kind(Kind kind, const Visit& visit) {
  if (kind == Kind::kNf4) return visit.template operator()<Kind::kNf4>();
  if (kind == Kind::kInt8) return visit.template operator()<Kind::kInt8>();
  if (kind == Kind::kFp8) return visit.template operator()<Kind::kFp8>();
  if (kind == Kind::kFp4) return visit.template operator()<Kind::kFp4>();
  if (kind == Kind::kFirstMoment) return visit.template operator()<Kind::kFirstMoment>();
  visit.template operator()<Kind::kSecondMoment>();
}

/// Calls `visit` with the index of each value of a unit, and the index of that value's scale.
template <typename Visit>
ZEROSHARD_INLINE void for_each_value(int64_t block, int64_t stride, const Visit& visit) {
  if (stride == 1) {
#pragma GCC ivdep
    for (int64_t i = 0; i < block; ++i) visit(i, 0);
    return;
  }
  for (int64_t row = 0; row < block; ++row) {
#pragma GCC ivdep
    for (int64_t i = 0; i < stride; ++i) visit(row * stride + i, i);
  }
}

template <Kind kKind>
ZEROSHARD_INLINE uint8_t nearest_code(float level) {
  if constexpr (kKind == Kind::kFp8) return c10::Float8_e4m3fn(level).x;
  int code = std::signbit(level) ? 8 : 0;
  for (int i = 0; i < 7; ++i)
    code += (float_level<2, 1>(i) + float_level<2, 1>(i + 1)) / 2 < std::fabs(level) ? 1 : 0;
  return static_cast<uint8_t>(code);
}

/// Fills in the codes of one block, and returns its scale. If the values are products of codes and
/// one scale, as those of a published file are, the result decodes to exactly those values.
///
/// A power of two can move between the scale and the codes. So the `largest` value may be taken to
/// have the highest code of its mantissa, which leaves a few scales to try.
template <Kind kKind>
float recover_codes(const Encoding& encoding, const float* values, float largest, uint8_t* codes) {
  const auto encode_with = [&](float scale, bool must_be_exact) {
    const float inverse = scale > 0 ? 1 / scale : 0;
    for (int64_t i = 0; i < encoding.unit(); i += encoding.stride) {
      codes[i] = nearest_code<kKind>(std::isfinite(inverse) ? values[i] * inverse : 0);
      if (must_be_exact && decode_value<kKind>(codes[i], scale) != values[i]) return false;
    }
    return true;
  };
  constexpr int kTopCode = kKind == Kind::kFp8 ? 126 : 7;
  constexpr int kMantissas = kKind == Kind::kFp8 ? 8 : 2;
  for (int top = kTopCode; top > kTopCode - kMantissas; --top) {
    const float guess = largest / decode_value<kKind>(top, 1);
    for (const int ulps : {0, 1, -1}) {
      const float scale = from_magnitude_bits(magnitude_bits(guess) + ulps);
      if (encode_with(scale, /*must_be_exact=*/true)) return scale;
    }
  }
  const float scale = largest / decode_value<kKind>(kTopCode, 1);
  encode_with(scale, /*must_be_exact=*/false);
  return scale;
}

template <Kind kKind>
ZEROSHARD_VECTOR_CLONES void encode_units(const Encoding encoding, const float* values,
                                          int64_t units, uint8_t* bytes) {
  const int64_t unit = encoding.unit();
  std::vector<uint8_t> unpacked(unit);
  for (; units > 0; --units, values += unit, bytes += encoding.unit_bytes()) {
    std::memset(bytes, 0, encoding.unit_bytes());
    auto* scales = reinterpret_cast<float*>(bytes);
    uint8_t* packed = bytes + 4 * encoding.stride;
    if (encoding.stride == 1) {
      int32_t largest = 0;
      for (int64_t i = 0; i < unit; ++i) largest = std::max(largest, magnitude_bits(values[i]));
      *scales = from_magnitude_bits(largest);
    } else {
      for_each_value(encoding.block, encoding.stride, [=](int64_t i, int64_t scale) {
        scales[scale] =
            from_magnitude_bits(std::max(magnitude_bits(scales[scale]), magnitude_bits(values[i])));
      });
    }
    uint8_t* codes = Encoding::is_packed(kKind) ? unpacked.data() : packed;
    if constexpr (Encoding::is_published(kKind)) {
      for (int64_t i = 0; i < encoding.stride; ++i)
        scales[i] = recover_codes<kKind>(encoding, values + i, scales[i], codes + i);
    } else {
      for_each_value(encoding.block, encoding.stride, [=](int64_t i, int64_t scale) {
        codes[i] = encode_value<kKind>(values[i], scales[scale], 0.5F);
      });
    }
    if constexpr (Encoding::is_packed(kKind)) {
#pragma GCC ivdep
      for (int64_t i = 0; i < unit / 2; ++i)
        packed[i] = static_cast<uint8_t>(codes[2 * i] << 4 | codes[2 * i + 1]);
    }
  }
}

/// The levels of all 16 codes fit in vector registers, so a lookup of eight codes is one shuffle.
using EightFloats = float __attribute__((vector_size(32)));
using EightCodes = int32_t __attribute__((vector_size(32)));

template <Kind kKind>
ZEROSHARD_INLINE void look_up_levels(const uint8_t* codes, int64_t count, float* levels) {
#ifdef __clang__  // Clang has no shuffle with indices that are known only at run time.
  for (int64_t i = 0; i < count; ++i)
    levels[i] = decode_value<kKind>(codes[i / 2] >> (i % 2 == 0 ? 4 : 0) & 15, 1);
#else
  EightFloats low{};
  EightFloats high{};
  for (int code = 0; code < 8; ++code) {
    low[code] = decode_value<kKind>(code, 1);
    high[code] = decode_value<kKind>(8 + code, 1);
  }
  for (int64_t i = 0; i < count; i += 8) {
    int32_t word = 0;
    std::memcpy(&word, codes + i / 2, sizeof word);
    // The shuffle uses only the lowest four bits of each index.
    const EightFloats found =
        __builtin_shuffle(low, high, word >> EightCodes{4, 0, 12, 8, 20, 16, 28, 24});
    std::memcpy(levels + i, &found, sizeof found);
  }
#endif
}

template <Kind kKind, typename T>
ZEROSHARD_VECTOR_CLONES void decode_units(const Encoding encoding, const uint8_t* bytes,
                                          int64_t units, T* out) {
  const int64_t unit = encoding.unit();
  std::vector<float> buffer(Encoding::is_packed(kKind) ? unit : 0);
  float* levels = buffer.data();
  for (; units > 0; --units, out += unit, bytes += encoding.unit_bytes()) {
    const auto* scales = reinterpret_cast<const float*>(bytes);
    const uint8_t* codes = bytes + 4 * encoding.stride;
    if constexpr (Encoding::is_packed(kKind)) look_up_levels<kKind>(codes, unit, levels);
    for_each_value(encoding.block, encoding.stride, [=](int64_t i, int64_t scale) {
      round_into(out[i], Encoding::is_packed(kKind) ? levels[i] * scales[scale]
                                                    : decode_value<kKind>(codes[i], scales[scale]));
    });
  }
}

ZEROSHARD_VECTOR_CLONES uint64_t checksum_of(const float* values, int64_t count, uint32_t first) {
  uint64_t sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    c10::BFloat16 rounded;
    round_into(rounded, values[i]);
    sum += uint64_t{rounded.x} * (mix_bits(first + static_cast<uint32_t>(i)) | 1U);
  }
  return sum;
}

}  // namespace

void encode(const Encoding& encoding, const at::Tensor& values, const at::Tensor& bytes) {
  const int64_t unit = encoding.unit();
  const int64_t whole = values.numel() / unit;
  const auto* from = values.const_data_ptr<float>();
  auto* to = bytes.data_ptr<uint8_t>();
  with_kind(encoding.kind, [&]<Kind kKind>() {
    at::parallel_for(0, whole, ceil_div(kGrainElements, unit), [&](int64_t begin, int64_t end) {
      encode_units<kKind>(encoding, from + begin * unit, end - begin,
                          to + begin * encoding.unit_bytes());
    });
    if (values.numel() == whole * unit) return;
    std::vector<float> last(from + whole * unit, from + values.numel());
    last.resize(unit);
    encode_units<kKind>(encoding, last.data(), 1, to + whole * encoding.unit_bytes());
  });
}

void decode(const Encoding& encoding, const at::Tensor& bytes, const at::Tensor& out) {
  if (out.numel() == 0) return;
  const int64_t unit = encoding.unit();
  const auto* from = bytes.const_data_ptr<uint8_t>();
  if (!out.is_cpu()) {
    return cuda::library().decode(
        {from, out.numel(), encoding.kind, unit, encoding.stride, encoding.unit_bytes()},
        out.data_ptr(), out.scalar_type(), out.device());
  }
  const int64_t whole = out.numel() / unit;
  with_kind(encoding.kind, [&]<Kind kKind>() {
    with_float_type(out.scalar_type(), [&]<typename T>(T /*zero*/) {
      auto* to = static_cast<T*>(out.data_ptr());
      at::parallel_for(0, whole, ceil_div(kGrainElements, unit), [&](int64_t begin, int64_t end) {
        decode_units<kKind>(encoding, from + begin * encoding.unit_bytes(), end - begin,
                            to + begin * unit);
      });
      if (out.numel() == whole * unit) return;
      std::vector<T> last(unit);
      decode_units<kKind>(encoding, from + whole * encoding.unit_bytes(), 1, last.data());
      std::copy_n(last.begin(), out.numel() - whole * unit, to + whole * unit);
    });
  });
}

uint64_t additive_checksum(const at::Tensor& values, int64_t first) {
  const auto* from = values.const_data_ptr<float>();
  std::atomic<uint64_t> sum = 0;
  at::parallel_for(0, values.numel(), kGrainElements, [&](int64_t begin, int64_t end) {
    sum += checksum_of(from + begin, end - begin, static_cast<uint32_t>(first + begin));
  });
  return sum;
}

}  // namespace zeroshard
