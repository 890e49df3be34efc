#include "kernels/llama.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty_like.h>

#include "base/plain_tensors.h"
#include "kernels/cuda.h"

namespace zeroshard {
namespace {

// The fewest elements that are worth a thread of their own.
constexpr int64_t kGrain = 1 << 15;

// The loops take their buffers by value, so that the compiler knows that no store can change them.

template <typename T>
ZEROSHARD_VECTOR_CLONES void rope_rows(const RopeBuffers data, int64_t begin, int64_t end) {
  const int64_t half = data.half;
  for (int64_t row = begin; row < end; ++row) {
    const float* cosine = data.cosine + row % data.positions * half;
    const float* sine = data.sine + row % data.positions * half;
    for (int64_t head = row * data.heads; head < (row + 1) * data.heads; ++head) {
      const T* in = static_cast<const T*>(data.in) + head * 2 * half;
      T* out = static_cast<T*>(data.out) + head * 2 * half;
#pragma GCC ivdep
      for (int64_t i = 0; i < half; ++i)
        rotate_pair(in[i], in[i + half], cosine[i], sine[i] * data.direction, out[i],
                    out[i + half]);
    }
  }
}

template <typename T>
ZEROSHARD_VECTOR_CLONES void swiglu_elements(const SwigluBuffers data, int64_t begin, int64_t end) {
  const T* gate = static_cast<const T*>(data.gate);
  const T* up = static_cast<const T*>(data.up);
  if (data.out != nullptr) {
#pragma GCC ivdep
    for (int64_t i = begin; i < end; ++i)
      round_into(static_cast<T*>(data.out)[i], swiglu_value(widen(gate[i]), widen(up[i])));
    return;
  }
#pragma GCC ivdep
  for (int64_t i = begin; i < end; ++i) {
    swiglu_slopes(widen(gate[i]), widen(up[i]), widen(static_cast<const T*>(data.to_out)[i]),
                  static_cast<T*>(data.to_gate)[i], static_cast<T*>(data.to_up)[i]);
  }
}

void run_swiglu(const SwigluBuffers& data, at::Device device) {
  if (data.count == 0) return;
  if (!device.is_cpu()) return cuda::library().swiglu(data, device);
  with_float_type(data.dtype, [&]<typename T>(T /*zero*/) {
    at::parallel_for(0, data.count, kGrain,
                     [&](int64_t begin, int64_t end) { swiglu_elements<T>(data, begin, end); });
  });
}

/// Returns `tensor` as a contiguous tensor. Throws unless it is as `model` is.
at::Tensor contiguous_like(const at::Tensor& model, const at::Tensor& tensor) {
  if (tensor.sizes() != model.sizes() || tensor.dtype() != model.dtype() ||
      tensor.device() != model.device()) {
    fail("a fused kernel needs tensors of one kind, but got ", model.toString(), model.sizes(),
         " and ", tensor.toString(), tensor.sizes(),
         ". Give the layer's weights one dtype and device.");
  }
  return tensor.contiguous();
}

}  // namespace

at::Tensor rope_kernel(const at::Tensor& x, const at::Tensor& cosine, const at::Tensor& sine,
                       bool backwards) {
  const PlainTensors plain;
  const at::Tensor in = x.contiguous();
  const at::Tensor cosines = cosine.contiguous();
  const at::Tensor sines = contiguous_like(cosine, sine);
  const int64_t half = cosine.size(1);
  if (x.dim() != 3 || x.size(1) != cosine.size(0) || x.size(2) % (2 * half) != 0 ||
      x.device() != cosine.device()) {
    fail("RoPE cannot rotate ", x.toString(), x.sizes(), " by ", cosine.toString(), cosine.sizes(),
         ". Give one row of angles for each position, and one angle for two elements of a head.");
  }
  at::Tensor out = at::empty_like(in);
  if (out.numel() == 0) return out;
  const RopeBuffers data{.dtype = in.scalar_type(),
                         .rows = in.size(0) * in.size(1),
                         .positions = in.size(1),
                         .heads = in.size(2) / (2 * half),
                         .half = half,
                         .direction = backwards ? -1.0F : 1.0F,
                         .cosine = cosines.const_data_ptr<float>(),
                         .sine = sines.const_data_ptr<float>(),
                         .in = in.const_data_ptr(),
                         .out = out.data_ptr()};
  if (!in.is_cpu()) {
    cuda::library().rope(data, in.device());
    return out;
  }
  with_float_type(data.dtype, [&]<typename T>(T /*zero*/) {
    at::parallel_for(0, data.rows, kGrain / in.size(2) + 1,
                     [&](int64_t begin, int64_t end) { rope_rows<T>(data, begin, end); });
  });
  return out;
}

at::Tensor swiglu_kernel(const at::Tensor& gate, const at::Tensor& up) {
  const PlainTensors plain;
  const at::Tensor gates = gate.contiguous();
  const at::Tensor ups = contiguous_like(gate, up);
  at::Tensor out = at::empty_like(gates);
  run_swiglu({gate.scalar_type(), gate.numel(), gates.const_data_ptr(), ups.const_data_ptr(),
              out.data_ptr()},
             gate.device());
  return out;
}

std::pair<at::Tensor, at::Tensor> swiglu_gradient_kernel(const at::Tensor& gate,
                                                         const at::Tensor& up,
                                                         const at::Tensor& to_out) {
  const PlainTensors plain;
  const at::Tensor gates = gate.contiguous();
  const at::Tensor ups = contiguous_like(gate, up);
  const at::Tensor to_outs = contiguous_like(gate, to_out);
  std::pair gradients{at::empty_like(gates), at::empty_like(gates)};
  run_swiglu({.dtype = gate.scalar_type(),
              .count = gate.numel(),
              .gate = gates.const_data_ptr(),
              .up = ups.const_data_ptr(),
              .to_out = to_outs.const_data_ptr(),
              .to_gate = gradients.first.data_ptr(),
              .to_up = gradients.second.data_ptr()},
             gate.device());
  return gradients;
}

}  // namespace zeroshard
