#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

namespace zeroshard {

/// A LoRA adapter, which makes a frozen weight W act as W + scale * B * A. The weight's storage
/// holds the adapter, and the dispatcher fallback applies it.
struct Adapter {
  int64_t rank() const { return a.size(0) / std::max<int64_t>(experts, 1); }
  /// For a stack of experts: views of `a` as [experts, rank, in], and of `b` as [experts, out,
  /// rank].
  std::pair<at::Tensor, at::Tensor> stacked() const {
    return {a.view({experts, rank(), -1}), b.view({-1, rank(), experts}).permute({2, 0, 1})};
  }
  /// Whether `tensor`, which is on the weight's storage, is the weight or a view of it. A detached
  /// alias is neither. It shows the frozen values alone, as a state dict needs.
  bool applies_to(const at::Tensor& tensor) const {
    const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
    return base.unsafeGetTensorImpl() == weight._unsafe_get_target();
  }

  /// A weak pointer, because the weight owns the adapter.
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weight;
  // For a stack of experts, the matrices have PEFT's layout.
  at::Tensor a;  // [rank, in], or [experts * rank, in]
  at::Tensor b;  // [out, rank], or [out, rank * experts]
  int64_t experts = 0;
  double scale = 0;
  double dropout = 0;
  bool transposed = false;  // Whether the weight is [in, out].
  std::function<bool()> is_training;
  /// Returns `a` and `b` for one use. Under tensor parallelism one of them is not split, and the
  /// ranks must add up their gradients for it.
  std::function<std::pair<at::Tensor, at::Tensor>(const Adapter&)> use;

  // How the weight has been read, from which an engine sees whether the adapter can train.
  mutable bool has_been_recorded = false;    // Autograd has recorded a use of the adapter.
  mutable bool bypassed_in_product = false;  // The model has computed with the weight alone.
  /// Autograd's sequence number at the latest other read of the weight alone. Outside a forward
  /// pass, such a read is only a look at the values.
  mutable uint64_t bypassed_at = 0;
};

}  // namespace zeroshard
