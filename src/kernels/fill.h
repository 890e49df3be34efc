#pragma once

#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "kernels/fill_tiles.h"

namespace zeroshard {

struct FillPath {
  std::string_view name;
  FillTiles run;
};

/// The paths that this processor can run, fastest first.
std::vector<FillPath> fill_paths();

/// Writes the elements from `first` on of the fill's endless sequence into a contiguous vector.
/// The values are computed in fp32 and then rounded to the vector's dtype.
void fill_random(const RandomFill& fill, int64_t first, const at::Tensor& out);

}  // namespace zeroshard
