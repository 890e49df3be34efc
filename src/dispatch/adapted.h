#pragma once

#include "dispatch/operator.h"

namespace zeroshard {

/// If the call reads a weight that has a LoRA adapter, runs the call as if the adapter had been
/// added to that weight, and returns true.
bool run_with_adapters(const Call& call);

/// Returns `tensor` itself, unless it shows a weight that has an adapter. In that case it returns
/// the sum of the two, through which gradients reach the adapter.
at::Tensor with_adapter(const at::Tensor& tensor);

}  // namespace zeroshard
