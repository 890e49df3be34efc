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

}  // namespace

void decode(const EncodedValues& encoded, void* out, c10::ScalarType dtype, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  with_float_type(dtype, [&]<typename T>(T /*zero*/) {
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
