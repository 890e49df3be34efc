#pragma once

// Operations on several deferred tensors that work on their recipes, so that none becomes whole.
// Each function either finishes the call and returns true, or does nothing and returns false.

#include "dispatch/operator.h"

namespace zeroshard {

/// For `cat` and `stack` in a scope, with which models fuse their experts or projections: returns a
/// deferred tensor.
bool defer_join(const Call& call);

/// For `equal`, with which loaders check that tied weights agree: compares two recipes piece by
/// piece.
bool compare_recipes(const Call& call);

}  // namespace zeroshard
