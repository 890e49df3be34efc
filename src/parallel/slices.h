#pragma once

#include <ATen/core/Tensor.h>

namespace zeroshard {

/// Whether `tensor` is a result of `copy_to_slices`, or is computed from one such result alone, as
/// by a view or a cast. Its gradient is then summed already. Throws if it is computed from such a
/// result and from other tensors, because no sum would be right for both.
bool is_copied_to_slices(const at::Tensor& tensor);

/// Returns an alias of `tensor` for which `is_copied_to_slices` holds, and which sums nothing. This
/// carries that fact across a cut in the graph.
at::Tensor mark_copied_to_slices(const at::Tensor& tensor);

}  // namespace zeroshard
