#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/update_math.h"

namespace zeroshard {

/// The tensors of one optimizer update. All are contiguous vectors of the same length, on the same
/// device.
struct UpdateTensors {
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

/// Applies `rule` in one pass over memory.
void fused_update(const UpdateRule& rule, const UpdateTensors& tensors);

/// Returns the sum of the squares of all elements, as an fp64 scalar on the vectors' device.
at::Tensor sum_of_squares(const std::vector<at::Tensor>& vectors);

}  // namespace zeroshard
