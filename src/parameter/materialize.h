#pragma once

#include "parameter/parallel_read.h"

namespace zeroshard {

/// Collective. Checks that all ranks have recorded the same writes, and gives every rank the random
/// keys and the supplied values of rank 0. The number of collectives does not grow with the number
/// of parameters.
void agree_on_recipes(Parameters parameters);

/// Collective. Agrees on the recipes, allocates the shards that are missing, and runs each recipe
/// on its shard. Does nothing, and does not communicate, if all the parameters are up to date.
/// By default, a long read from files prints its progress.
void materialize(Parameters parameters, const ReadProgress& progress = {});

/// Collective. Shards a parameter by another spec, and keeps its values.
void change_spec(ShardedParameter& parameter, const ShardingSpec& given);

/// Collective. Shards a parameter anew after its tensor has been given another shape with the same
/// elements, as by `unsqueeze_`. The cuts between shards depend on the shape.
void change_shape(ShardedParameter& parameter, const Shape& shape);

/// Collective if the parameter has a shard, which is then gathered. Returns a recipe that gives any
/// range of the parameter's present values.
Recipe full_recipe(ShardedParameter& parameter);

/// Notes that the parameter's recipe holds a full-sized tensor of `bytes` bytes. Once several MiB
/// of those have built up on this thread, this call materializes their parameters in order to free
/// them, and is then collective.
void note_held_values(ShardedParameter& parameter, int64_t bytes);

}  // namespace zeroshard
