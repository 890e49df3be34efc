#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/update_math.h"

namespace zeroshard {

/// Contiguous vectors of one length, on one device.
struct UpdateTensors {
  at::Tensor weight;
  at::Tensor gradient;
  at::Tensor first;    // Undefined for plain SGD.
  at::Tensor second;   // Adam only.
  at::Tensor rounded;  // Defined if `weight` is the fp32 master of these 16-bit values.
};

/// Applies `rule` in one pass over memory.
void fused_update(const UpdateRule& rule, const UpdateTensors& tensors);

/// The sum of the squares of all elements, as an fp64 scalar on the vectors' device.
at::Tensor sum_of_squares(const std::vector<at::Tensor>& vectors);

}  // namespace zeroshard
