#include "kernels/logits.h"

#include <ATen/ATen.h>

#include "kernels/cuda.h"

namespace zeroshard {
namespace {

bool has_kernel(const at::Tensor& logits) {
  return logits.is_cuda() && logits.scalar_type() != at::kDouble;
}

cuda::Logits raw(const at::Tensor& logits) {
  return {logits.const_data_ptr(), logits.scalar_type(), logits.size(0), logits.size(1),
          logits.device()};
}

}  // namespace

at::Tensor row_log_sum_exp(const at::Tensor& logits) {
  const at::ScalarType wide = at::promote_types(logits.scalar_type(), at::kFloat);
  // Without the custom kernel, compute the log-sum-exp as x - log_softmax(x) for the first column.
  // log_softmax is one kernel, whereas at::logsumexp is several.
  if (!has_kernel(logits))
    return logits.narrow(1, 0, 1) - at::log_softmax(logits, 1, wide).narrow(1, 0, 1);
  at::Tensor out = at::empty({logits.size(0), 1}, logits.options().dtype(wide));
  cuda::library().row_log_sum_exp(raw(logits), out.data_ptr<float>());
  return out;
}

at::Tensor logit_gradient(const at::Tensor& logits, const LogitTerms& terms) {
  if (!has_kernel(logits)) {
    return (logits - terms.total)
        .exp_()
        .mul_(terms.to_total)
        .scatter_add_(1, terms.target, terms.to_target)
        .to(logits.scalar_type());
  }
  at::Tensor out = at::empty_like(logits);
  cuda::library().logit_gradient(
      raw(logits),
      {terms.total.const_data_ptr<float>(), terms.to_total.const_data_ptr<float>(),
       terms.target.const_data_ptr<int64_t>(), terms.to_target.const_data_ptr<float>()},
      out.data_ptr());
  return out;
}

}  // namespace zeroshard
