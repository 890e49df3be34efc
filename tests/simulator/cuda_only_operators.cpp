// For a CUDA tensor, ATen calls these operators by a path that the CPU build lacks. They are
// written with differentiable operations, so that they also stand in for autograd's kernels.

#include <ATen/TensorOperators.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/histc.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <torch/library.h>

namespace zeroshard::simulator {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

// ATen would find no fused kernel for CUDA, and would keep the whole matrix of scores.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const MaybeTensor& mask, double dropout, bool causal, std::optional<double> scale,
                 bool grouped) {
  const auto suits = [&](const Tensor& input) {
    return input.dim() == 4 && input.numel() > 0 && input.stride(3) == 1 &&
           input.size(0) == query.size(0) && input.size(3) == query.size(3) &&
           (grouped || input.size(1) == query.size(1));
  };
  if ((mask && mask->defined()) || dropout != 0 || !suits(query) || !suits(key) || !suits(value)) {
    return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale,
                                                    grouped);
  }
  return std::get<0>(
      at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, causal, {}, scale));
}

Tensor with_bias(const Tensor& gates, const MaybeTensor& bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input, const Tensor& hidden,
                                             const Tensor& cell, const MaybeTensor& input_bias,
                                             const MaybeTensor& hidden_bias) {
  const auto gates = (with_bias(input, input_bias) + with_bias(hidden, hidden_bias)).chunk(4, 1);
  const Tensor next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next.tanh(), next, Tensor()};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input, const Tensor& hidden, const Tensor& state,
                                    const MaybeTensor& input_bias, const MaybeTensor& hidden_bias) {
  const auto of_input = with_bias(input, input_bias).chunk(3, 1);
  const auto of_state = with_bias(hidden, hidden_bias).chunk(3, 1);
  const Tensor reset = (of_input[0] + of_state[0]).sigmoid();
  const Tensor keep = (of_input[1] + of_state[1]).sigmoid();
  const Tensor fresh = (of_input[2] + reset * of_state[2]).tanh();
  return {(state - fresh) * keep + fresh, Tensor()};
}

// CUDA's kernel also counts integers, which the CPU's refuses.
Tensor histogram(const Tensor& values, int64_t bins, const at::Scalar& least,
                 const at::Scalar& most) {
  const at::AutoDispatchBelowAutograd below_autograd;
  const Tensor real = values.is_floating_point() ? values : values.to(at::kDouble);
  return at::histc(real, bins, least, most).to(values.scalar_type());
}

void register_cuda_only_operators(torch::Library& library) {
  library.impl("scaled_dot_product_attention", &attention);
  library.impl("_thnn_fused_lstm_cell", &lstm_cell);
  library.impl("_thnn_fused_gru_cell", &gru_cell);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradCUDA, library) {
  register_cuda_only_operators(library);
  library.impl("histc", &histogram);
}
TORCH_LIBRARY_IMPL(aten, CUDA, library) { register_cuda_only_operators(library); }

}  // namespace zeroshard::simulator
