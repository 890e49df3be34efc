#pragma once

#include <span>

#include <ATen/core/Tensor.h>

#include "kernels/update_math.h"

namespace zeroshard {

/// The optimizer's update of one parameter. The tensors are contiguous vectors of the same length,
/// except that 8-bit Adam's moments are encoded.
struct Update {
  UpdateRule rule;
  at::Tensor weight;
  at::Tensor gradient;
  // The first moment, or SGD's momentum. Undefined for SGD without momentum.
  at::Tensor first;
  // The second moment. Defined only for Adam.
  at::Tensor second;
  // If `weight` is an fp32 master copy, this receives the new weight rounded to 16 bits. Otherwise
  // it is undefined.
  at::Tensor rounded;
};

/// Applies the updates, which must all be on one device, in one pass over memory. On a GPU, all
/// updates with the same dtypes share one launch.
void fused_update(std::span<const Update> updates);

}  // namespace zeroshard
