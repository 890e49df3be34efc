#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

namespace zeroshard {

/// A LoRA adapter, which makes a frozen weight W act as W + scale * B * A. The weight's storage
/// holds the adapter, and the dispatcher fallback applies it.
struct Adapter {
  int64_t rank() const { return a.size(0); }
  /// Whether `tensor`, which is on the weight's storage, is the weight or a view of it. A detached
  /// alias is neither. It shows the frozen values alone, as a state dict needs.
  bool applies_to(const at::Tensor& tensor) const {
    const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
    return base.unsafeGetTensorImpl() == weight._unsafe_get_target();
  }

  /// A weak pointer, because the weight owns the adapter.
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weight;
  at::Tensor a;  // [rank, in]
  at::Tensor b;  // [out, rank]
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
