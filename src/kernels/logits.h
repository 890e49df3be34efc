#pragma once

#include <ATen/core/Tensor.h>

// The two passes of a cross-entropy over a contiguous matrix of logits. On a GPU each is one
// kernel, where ATen's operations would write and read the matrix in fp32 several times.

namespace zeroshard {

/// The log-sum-exp of each row, as a column in fp32 or wider.
at::Tensor row_log_sum_exp(const at::Tensor& logits);

/// Contiguous columns with a row for each row of logits. The real ones are in fp32 or wider.
struct LogitTerms {
  at::Tensor total;      // The log-sum-exp over the whole vocabulary.
  at::Tensor to_total;   // Its gradient.
  at::Tensor target;     // The index of one logit in the row.
  at::Tensor to_target;  // That logit's own gradient.
};

/// The gradient of the logits, in their dtype.
at::Tensor logit_gradient(const at::Tensor& logits, const LogitTerms& terms);

}  // namespace zeroshard
