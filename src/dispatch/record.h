#pragma once

#include "dispatch/operator.h"

namespace zeroshard {

/// Tensors of at most this many elements are made at once, so that `accessor` and
/// `torch::tensor` work in a scope. They are sharded once they are known to be parameters.
inline constexpr int64_t kLargestEager = 16384;

// Each of these finishes the call without touching a parameter's data and returns true, or does
// nothing and returns false.

/// Makes a deferred tensor in place of a factory's result.
bool defer_factory(const Call& call, const ShardingSpec& home);
/// Appends an in-place write to its target's recipe.
bool record_write(const Call& call);
/// Makes a deferred tensor whose recipe reads those of the arguments.
bool derive(const Call& call);

/// After a call has run in a scope: moves a new floating-point result onto an ordinary page, so
/// that it is sharded should it become a parameter.
void watch_result(const Call& call);

}  // namespace zeroshard
