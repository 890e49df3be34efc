#pragma once

#include "dispatch/operator.h"

namespace zeroshard {

/// Runs a call that has a gradient marker among its arguments. Norms, and element-wise changes by
/// numbers, work on the shards. For any other operation the gradients are gathered, and
/// `run_with_data` is called.
void run_on_gradients(const Call& call, void (*run_with_data)(const Call&));

}  // namespace zeroshard
