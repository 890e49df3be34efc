#pragma once

// The two ways in which a tensor becomes a ShardedParameter.

#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// Whether the tensor looks as `register_parameter` leaves it, which is a leaf that requires grad.
bool is_parameter(const at::Tensor& tensor);

/// For a tensor that was made in a scope. Shards `storage` by that scope's spec if `tensor` is on
/// the storage and is a parameter. Otherwise does nothing.
void shard_if_parameter(ManagedStorage& storage, const at::Tensor& tensor);

/// For any tensor, such as a frozen parameter or one that was built outside a scope. Shards the
/// tensor by `spec`, and keeps its values. A tensor that is sharded already keeps its own spec. The
/// parameter gets the mesh's next ID unless `id` is given.
ParameterPtr adopt(const at::Tensor& tensor, const ShardingSpec& spec,
                   std::optional<int64_t> id = std::nullopt);

}  // namespace zeroshard
