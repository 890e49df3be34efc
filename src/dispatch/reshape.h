#pragma once

// Operations that give a managed tensor another storage, size or dtype.

#include "dispatch/operator.h"

namespace zeroshard {

/// `tensor.set_data(replacement)` is about to run, as in `Module::to`. If `tensor` is a sharded
/// parameter, this shards `replacement` under the same ID, so that the parameter stays sharded.
void before_set_data(const at::Tensor& tensor, const at::Tensor& replacement);

// The next two return false, and do nothing, if the call involves no sharded parameter.

/// For `set_`, with which `torch::load` gives a parameter another storage.
bool run_set(const Call& call);
/// For `resize_` and `resize_as_`.
bool run_resize(const Call& call);

/// For `view(dtype)`.
void run_reinterpret(const Call& call);

}  // namespace zeroshard
