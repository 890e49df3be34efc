#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

// The vectors given to these functions are contiguous, and on one device. On a GPU, all vectors of
// one dtype share one launch.

namespace zeroshard {

/// Returns the sum of the squares of all elements, as an fp64 scalar on the vectors' device.
at::Tensor sum_of_squares(const std::vector<at::Tensor>& vectors);

/// Adds up the results of `partial_squares`. If they are ordered by their vectors' dtypes, the
/// result has the bits of `sum_of_squares`.
at::Tensor add_up_squares(const at::Tensor& sums);

/// Returns for each vector a short fp64 vector, whose elements add up to the sum of its squares.
std::vector<at::Tensor> partial_squares(const std::vector<at::Tensor>& vectors);

}  // namespace zeroshard
