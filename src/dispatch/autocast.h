#pragma once

// Autocast makes a 16-bit copy of an fp32 weight, and both its cache and autograd keep that copy.
// Each rank would then hold the whole model. So the copy that autocast gets is a *lazy cast*, which
// has no data, and is computed again for each operation that reads it.

#include "dispatch/operator.h"

namespace zeroshard {

/// Runs a call whose sharded weights autocast may cast, or one of those casts. Returns false for
/// any other call.
bool run_under_autocast(const Call& call);

}  // namespace zeroshard
