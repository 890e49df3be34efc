#pragma once

#include <ATen/core/Tensor.h>

// The element-wise steps of a Llama layer, each as one pass over memory. Autograd does not see
// these functions.

namespace zeroshard {

/// RoPE. `x` has the shape [batch, positions, heads * head size], and `cosine` and `sine` are fp32
/// tables of shape [positions, head size / 2]. Element i of each head is rotated together with
/// element i + head size / 2. Rotating `backwards` is the backward pass.
at::Tensor rope_kernel(const at::Tensor& x, const at::Tensor& cosine, const at::Tensor& sine,
                       bool backwards);

/// Returns silu(gate) * up. Both tensors have the same shape and dtype.
at::Tensor swiglu_kernel(const at::Tensor& gate, const at::Tensor& up);
/// Returns the gradients of `gate` and `up`.
std::pair<at::Tensor, at::Tensor> swiglu_gradient_kernel(const at::Tensor& gate,
                                                         const at::Tensor& up,
                                                         const at::Tensor& to_out);

}  // namespace zeroshard
