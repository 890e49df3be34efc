#pragma once

#include <functional>

#include <torch/optim/optimizer.h>

namespace zeroshard {

/// Takes a few trial steps with optimizers from `make`. Throws if an element's update depends on
/// other elements or on the tensor's shape, since a flat shard would then be updated wrongly.
void require_elementwise(
    const std::function<std::unique_ptr<torch::optim::Optimizer>(const at::Tensor&)>& make,
    at::Device device);

}  // namespace zeroshard
