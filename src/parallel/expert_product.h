#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace zeroshard {

/// The consecutive experts that a rank computes, and how many rows each of them has.
struct ExpertRows {
  int64_t first_expert = 0;
  std::vector<int64_t> counts;
};

/// Multiplies each expert's rows of `input` by its matrix in `stack`. The matrices are fetched for
/// the product, and again for its backward. For a stack that `has_own_experts`, only this rank's
/// experts are fetched, and the gradient is a sparse tensor that has only those.
at::Tensor expert_product(const at::Tensor& input, const at::Tensor& stack, bool transposed,
                          const ExpertRows& rows);

}  // namespace zeroshard
