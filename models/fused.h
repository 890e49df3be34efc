#pragma once

#include <ATen/core/Tensor.h>

// The kernels of kernels/llama.h as differentiable functions.

namespace zeroshard::models {

/// `rope_kernel` describes the arguments.
at::Tensor rope(const at::Tensor& x, const at::Tensor& cosine, const at::Tensor& sine);

/// Returns silu(gate) * up. Autograd keeps only the two inputs, and not silu(gate) as well.
at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);

}  // namespace zeroshard::models
