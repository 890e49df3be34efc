#include "kernels/cuda.h"
#include "kernels/device_code.h"
#include "kernels/float_types.h"

namespace zeroshard::cuda {
namespace {

// Each loop iteration decodes one pack, which lies within one unit.
template <Encoding::Kind kKind, bool kIsPacked, typename Values>
__global__ void decode_kernel(EncodedValues encoded, Values* out) {
  for (int64_t pack = thread_index(); pack < encoded.count / Values::kSize;
       pack += thread_count()) {
    const int64_t index = pack * Values::kSize / encoded.unit;
    const auto first = static_cast<int>(pack * Values::kSize - index * encoded.unit);
    const auto stride = static_cast<int>(encoded.stride);
    const uint8_t* unit = encoded.bytes + index * encoded.unit_bytes;
    const uint8_t* codes = unit + 4 * stride;
    Values values;
    ZEROSHARD_UNROLL
    for (int j = 0; j < Values::kSize; ++j) {
      const int i = first + j;
      const uint8_t code = kIsPacked ? codes[i / 2] >> (i % 2 == 0 ? 4 : 0) & 15 : codes[i];
      const float scale = reinterpret_cast<const float*>(unit)[stride == 1 ? 0 : i % stride];
      round_into(values.values[j], decode_value<kKind>(code, scale));
    }
    out[pack] = values;
  }
}

// An NF4 unit is nine words of 4 bytes: its scale, and then eight codes in each. Four units fill
// nine loads of 16 bytes, in which a thread takes whichever words lie there.
constexpr int kUnitWords = 9;
using Words = Pack<uint32_t, 4>;

template <typename Values>
__global__ void nf4_kernel(const Words* in, int64_t loads, Values* out) {
  for (int64_t load = thread_index(); load < loads; load += thread_count()) {
    const Words words = in[load];
    int64_t unit = load * Words::kSize / kUnitWords;
    auto place = static_cast<int>(load * Words::kSize - unit * kUnitWords);
    float scale = reinterpret_cast<const float*>(in)[unit * kUnitWords];
    ZEROSHARD_UNROLL
    for (int i = 0; i < Words::kSize; ++i, ++place) {
      const uint32_t word = words.values[i];
      if (place == kUnitWords) {
        place = 0;
        ++unit;
        std::memcpy(&scale, &word, sizeof scale);
      }
      if (place == 0) continue;
      Values values;
      ZEROSHARD_UNROLL
      for (int j = 0; j < Values::kSize; ++j)
        round_into(values.values[j],
                   decode_value<Encoding::Kind::kNf4>(word >> 4 * (j ^ 1) & 15, scale));
      out[unit * (kUnitWords - 1) + place - 1] = values;
    }
  }
}

/// Decodes what `nf4_kernel` can, and moves `encoded` and `out` past it.
template <typename T>
void decode_nf4_words(EncodedValues& encoded, void*& out) {
  const int64_t units = encoded.count / kNf4Block / Words::kSize * Words::kSize;
  const auto addresses =
      reinterpret_cast<uintptr_t>(encoded.bytes) | reinterpret_cast<uintptr_t>(out);
  if (encoded.kind != Encoding::Kind::kNf4 || encoded.unit != kNf4Block || encoded.stride != 1 ||
      units == 0 || addresses % 16 != 0)
    return;
  const int64_t loads = units * kUnitWords / Words::kSize;
  nf4_kernel<<<blocks_for(loads), kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(
      reinterpret_cast<const Words*>(encoded.bytes), loads, static_cast<Pack<T, 8>*>(out));
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  encoded.bytes += units * encoded.unit_bytes;
  encoded.count -= units * kNf4Block;
  out = static_cast<T*>(out) + units * kNf4Block;
}

}  // namespace

void decode(const EncodedValues& all, void* out, c10::ScalarType dtype, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  with_float_type(dtype, [&]<typename T>(T /*zero*/) {
    EncodedValues encoded = all;
    decode_nf4_words<T>(encoded, out);
    if (encoded.count == 0) return;
    with_pack<T>(encoded.count | encoded.unit, {out}, [&]<typename Values>(Values /*pack*/) {
      const unsigned blocks = blocks_for(encoded.count / Values::kSize);
      const auto stream = c10::cuda::getCurrentCUDAStream();
      using Kind = Encoding::Kind;
      auto* packs = static_cast<Values*>(out);
      if (encoded.kind == Kind::kNf4) {
        decode_kernel<Kind::kNf4, true, Values><<<blocks, kThreads, 0, stream>>>(encoded, packs);
      } else if (encoded.kind == Kind::kFp4) {
        decode_kernel<Kind::kFp4, true, Values><<<blocks, kThreads, 0, stream>>>(encoded, packs);
      } else if (encoded.kind == Kind::kFp8) {
        decode_kernel<Kind::kFp8, false, Values><<<blocks, kThreads, 0, stream>>>(encoded, packs);
      } else {
        decode_kernel<Kind::kInt8, false, Values><<<blocks, kThreads, 0, stream>>>(encoded, packs);
      }
    });
  });
}

}  // namespace zeroshard::cuda
