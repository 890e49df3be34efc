#pragma once

// Deferred initialization: operations that are recorded in a recipe, in place of being run.

#include "dispatch/operator.h"

namespace zeroshard {

/// A tensor of at most this many elements gets its data at once, so that `accessor` and
/// `torch::tensor` work in a scope. Such a tensor is still sharded if it becomes a parameter.
inline constexpr int64_t kLargestEager = 16384;

// Each of the next three functions either finishes the call without touching a parameter's data and
// returns true, or does nothing and returns false.

/// For a factory, such as `empty`: returns a deferred tensor in place of the factory's result.
bool defer_factory(const Call& call, const ShardingSpec& spec);
/// For an in-place write, such as `normal_`: appends the write to its target's recipe.
bool record_write(const Call& call);
/// For an element-wise operator or a conversion, such as `randn(...) * 0.02`: returns a deferred
/// tensor whose recipe reads the recipes of the arguments.
bool defer_result(const Call& call);

/// Whether the tensor's values can be computed from its storage's recipe alone.
bool is_replayable(const at::Tensor& tensor);

/// To be called after a call has run. In a scope, moves a new floating-point result onto a
/// ManagedStorage, so that the result is sharded if it becomes a parameter.
void watch_result(const Call& call);

}  // namespace zeroshard
