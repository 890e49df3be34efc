#pragma once

#include <torch/optim/optimizer.h>

#include "model/shard_model.h"

namespace zeroshard {

/// What an engine keeps for one parameter. Vectors cover this rank's range unless they say whole.
struct ParameterState : Parameter {
  explicit ParameterState(Parameter parameter) : Parameter(std::move(parameter)) {}

  /// The most precise copy of this rank's range, which is the one that the optimizer updates.
  at::Tensor weight() const { return master.defined() ? master : page->local(); }
  /// Tells autograd that the values have changed.
  void bump_version() const {
    for (const at::Tensor& leaf : leaves) leaf.unsafeGetTensorImpl()->bump_version();
  }

  bool trainable = false;
  size_t group = 0;
  at::ScalarType master_dtype =
      at::kFloat;  // Of the master, gradient sum, moments and state dicts.

  at::Tensor master;  // In fp32 under mixed precision, and on the host under offload.
  NamedTensors moments;
  bool blank = true;  // No update or load has written the moments, which are all zeros.
  int64_t updates = 0;
  std::unique_ptr<torch::optim::Optimizer> plugin;

  at::Tensor gradient;  // The sum over ranks and micro-batches, padded to a whole chunk.
  bool has_gradient = false;
  at::Tensor local_sum;  // Whole. Gradients that this rank has yet to send.
  bool used = false;     // This rank has had a gradient for it since the last update.
  at::Tensor withheld;   // What `grad()` shows between backward passes.
};

}  // namespace zeroshard
