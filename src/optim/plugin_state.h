#pragma once

// A torch::optim optimizer shows its state only to an archive, so these functions go through one.
// The optimizer must have exactly one parameter.

#include <torch/optim/optimizer.h>

#include "model/model_view.h"

namespace zeroshard {

/// Returns a copy of the optimizer's state by name. A number becomes a tensor with no dimensions.
NamedTensors read_plugin_state(torch::optim::Optimizer& plugin);

/// Gives a new optimizer the state that `read_plugin_state` returned.
void write_plugin_state(torch::optim::Optimizer& plugin, const NamedTensors& state);

}  // namespace zeroshard
