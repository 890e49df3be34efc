#pragma once

// The optimizers of torch::optim as plug-ins.

#include <torch/optim/optimizer.h>

#include "optim/optimizer_state.h"

namespace zeroshard {

using TorchOptimizerPtr = std::unique_ptr<torch::optim::Optimizer>;
using TorchGroups = std::vector<torch::optim::OptimizerParamGroup>;

/// The settings of a group of `optimizer`, if zeroshard has a kernel for them.
std::optional<GroupSettings> fused_settings(const torch::optim::Optimizer& optimizer,
                                            const torch::optim::OptimizerOptions& options);

/// A copy of one parameter's state by name. A number becomes a tensor with no dimensions.
NamedTensors read_torch_state(const torch::optim::OptimizerParamState& state);

/// Runs one optimizer, with the settings that `groups` has at each step. `groups` must outlive the
/// plug-in. If `reach` is empty, it is kElement for LibTorch's own classes, and otherwise kTensor.
std::shared_ptr<Plugin> torch_plugin(TorchOptimizerPtr optimizer, TorchGroups& groups,
                                     std::optional<Plugin::Reach> reach);

/// Runs one optimizer from `make` for each parameter. The first is made at once, for a small tensor
/// on `device`, to learn its class.
std::shared_ptr<Plugin> torch_plugins(
    const std::function<TorchOptimizerPtr(const Plugin::Item&)>& make, const GroupSettings& group,
    at::Device device);

}  // namespace zeroshard
