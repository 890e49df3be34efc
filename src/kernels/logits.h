#pragma once

#include <ATen/core/Tensor.h>

// These functions are the forward and backward passes of a cross-entropy over a contiguous matrix
// of logits. On a GPU each pass is one kernel, whereas ATen's operations would write and read the
// matrix in fp32 several times.

namespace zeroshard {

/// Returns the log-sum-exp of each row, as a column in fp32 or wider.
at::Tensor row_log_sum_exp(const at::Tensor& logits);

/// The per-row inputs of the backward pass. Each tensor is contiguous and has the shape [rows, 1].
/// `target` is int64, and the others are fp32 or wider.
struct LogitTerms {
  at::Tensor total;      // The log-sum-exp over the whole vocabulary.
  at::Tensor to_total;   // The gradient of the loss with respect to `total`.
  at::Tensor target;     // The column of the row's target logit.
  at::Tensor to_target;  // An extra gradient that is added to the target logit's.
};

/// Returns the gradient of the loss with respect to the logits, in the dtype of the logits.
at::Tensor logit_gradient(const at::Tensor& logits, const LogitTerms& terms);

}  // namespace zeroshard
