#pragma once

#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "kernels/fill_tiles.h"

namespace zeroshard {

/// An implementation of the random fill for one CPU instruction set.
struct FillPath {
  std::string_view name;
  FillTiles run;
};

/// Returns the implementations that this processor can run, fastest first.
std::vector<FillPath> fill_paths();

/// A `RandomFill` defines an endless sequence of values. This writes that sequence, starting at
/// index `first`, into the contiguous vector `out`. The values are computed in fp32 and then
/// rounded to the vector's dtype.
void fill_random(const RandomFill& fill, int64_t first, const at::Tensor& out);

}  // namespace zeroshard
