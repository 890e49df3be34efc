#include "kernels/cuda.h"
#include "kernels/device_code.h"

namespace zeroshard::cuda {
namespace {

// Each loop iteration takes one pack from the first half of a head, and the same pack from the
// second half. `packs` is the number of packs in a half. `Index` has 32 bits where that is enough,
// because a GPU divides 64-bit integers slowly.
template <typename P, typename Index>
__global__ void rope_kernel(RopeBuffers data, Index packs, Index count) {
  using Angles = Pack<float, P::kSize>;
  const P* in = static_cast<const P*>(data.in);
  P* out = static_cast<P*>(data.out);
  for (int64_t i = thread_index(); i < count; i += thread_count()) {
    const Index head = Index(i) / packs;
    const Index pack = Index(i) % packs;
    const Index angle = head / Index(data.heads) % Index(data.positions) * packs + pack;
    const int64_t first = int64_t{head} * 2 * packs + pack;
    P x = in[first];
    P y = in[first + packs];
    const Angles cosine = reinterpret_cast<const Angles*>(data.cosine)[angle];
    const Angles sine = reinterpret_cast<const Angles*>(data.sine)[angle];
    ZEROSHARD_UNROLL
    for (int j = 0; j < P::kSize; ++j) {
      rotate_pair(x.values[j], y.values[j], cosine.values[j], sine.values[j] * data.direction,
                  x.values[j], y.values[j]);
    }
    out[first] = x;
    out[first + packs] = y;
  }
}

template <typename P>
__global__ void swiglu_kernel(SwigluBuffers data) {
  for (int64_t i = thread_index(); i < data.count / P::kSize; i += thread_count()) {
    P gate = static_cast<const P*>(data.gate)[i];
    const P up = static_cast<const P*>(data.up)[i];
    ZEROSHARD_UNROLL
    for (int j = 0; j < P::kSize; ++j)
      round_into(gate.values[j], swiglu_value(widen(gate.values[j]), widen(up.values[j])));
    static_cast<P*>(data.out)[i] = gate;
  }
}

template <typename P>
__global__ void swiglu_gradient_kernel(SwigluBuffers data) {
  for (int64_t i = thread_index(); i < data.count / P::kSize; i += thread_count()) {
    P gate = static_cast<const P*>(data.gate)[i];
    P up = static_cast<const P*>(data.up)[i];
    const P to_out = static_cast<const P*>(data.to_out)[i];
    ZEROSHARD_UNROLL
    for (int j = 0; j < P::kSize; ++j) {
      swiglu_slopes(widen(gate.values[j]), widen(up.values[j]), widen(to_out.values[j]),
                    gate.values[j], up.values[j]);
    }
    static_cast<P*>(data.to_gate)[i] = gate;
    static_cast<P*>(data.to_up)[i] = up;
  }
}

template <typename P>
void launch_rope(const RopeBuffers& data) {
  const int64_t packs = data.half / P::kSize;
  const int64_t count = data.rows * data.heads * packs;
  const auto stream = c10::cuda::getCurrentCUDAStream();
  if (count <= UINT32_MAX) {
    rope_kernel<P, uint32_t><<<blocks_for(count), kThreads, 0, stream>>>(data, packs, count);
  } else {
    rope_kernel<P, int64_t><<<blocks_for(count), kThreads, 0, stream>>>(data, packs, count);
  }
}

template <typename P>
void launch_swiglu(const SwigluBuffers& data) {
  const unsigned blocks = blocks_for(data.count / P::kSize);
  const auto stream = c10::cuda::getCurrentCUDAStream();
  if (data.out != nullptr) {
    swiglu_kernel<P><<<blocks, kThreads, 0, stream>>>(data);
  } else {
    swiglu_gradient_kernel<P><<<blocks, kThreads, 0, stream>>>(data);
  }
}

}  // namespace

void rope(const RopeBuffers& data, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  with_float_type(data.dtype, [&]<typename T>(T /*zero*/) {
    with_pack<T>(data.half, {data.in, data.out, data.cosine, data.sine},
                 [&]<typename P>(P /*zero*/) { launch_rope<P>(data); });
  });
}

void swiglu(const SwigluBuffers& data, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  with_float_type(data.dtype, [&]<typename T>(T /*zero*/) {
    with_pack<T>(data.count, {data.gate, data.up, data.out, data.to_out, data.to_gate, data.to_up},
                 [&]<typename P>(P /*zero*/) { launch_swiglu<P>(data); });
  });
}

}  // namespace zeroshard::cuda
