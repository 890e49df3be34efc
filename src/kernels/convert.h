#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace zeroshard {

/// A copy between two contiguous floating-point vectors on one device, whose dtypes may differ.
struct Conversion {
  at::Tensor to;
  /// May be shorter than `to`, or undefined. The missing elements count as zeros.
  at::Tensor from;
  /// Whether the values are added to those in `to`, and do not replace them.
  bool adds = false;
};

/// Performs the conversions, with every value multiplied by `scale`, which must be a power of two.
/// On a GPU, all conversions between the same dtypes share one launch.
void convert_all(const std::vector<Conversion>& conversions, double scale = 1);

}  // namespace zeroshard
