#pragma once

#include <zeroshard/zero_init.h>

#include "parameter/sharding_spec.h"

namespace zeroshard {

/// The spec of a new scope. What neither the config nor the options state comes from the enclosing
/// scope, if there is one.
ShardingSpec scope_spec(const Settings& settings, const InitOptions& options);

}  // namespace zeroshard
