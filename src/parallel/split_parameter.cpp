#include <zeroshard/tensor_parallel.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "dispatch/adopt.h"
#include "dispatch/scope.h"
#include "parameter/init_ops.h"
#include "parameter/materialize.h"

namespace zeroshard {

void split_parameter(const at::Tensor& parameter, int64_t dim, int64_t fused) {
  const ShardingSpec* scope = Scope::current();
  if (scope == nullptr || scope->groups->tensor.size() == 1) return;
  const Group& ranks = scope->groups->tensor;
  const auto known = info(parameter);
  const Split split{known ? known->unsplit_shape : parameter.sizes().vec(),
                    at::maybe_wrap_dim(dim, parameter.dim()), fused, ranks.size(), ranks.rank()};
  // A parameter that is tied to an earlier layer has been split already.
  if (known && ShardedParameter::of(parameter)->spec().split == split) return;
  if (split.shape.empty() || parameter.numel() == 0 || fused < 1 ||
      split.shape[split.dim] % fused != 0 || split.shape[split.dim] / fused < split.ranks) {
    fail("dimension ", dim, " of a parameter of shape ", at::IntArrayRef(split.shape), " in ",
         fused, " fused parts cannot be split among ", split.ranks,
         " ranks. Give equal parts, and no more tensor-parallel ranks than a part has entries.");
  }
  const bool has_views = parameter.storage().use_count() > 1;
  const ParameterPtr unsplit = adopt(parameter, *scope);
  if (has_views || unsplit->spec().split || unsplit->owner() != nullptr || unsplit->is_open() ||
      &unsplit->groups().mesh != &scope->groups->mesh) {
    fail(
        unsplit->label(),
        " cannot be split: it is split another way, has a view, is held by an "
        "engine or a guard, or was built on another mesh. Split it right after it is initialized.");
  }

  // The slice is a new parameter with the same ID, whose recipe selects from the unsplit values.
  const PlainTensors plain;
  const bool had_shard = unsplit->residency() != ShardedParameter::Residency::kUnmaterialized;
  const Recipe values = full_recipe(*unsplit);
  RankInputs inputs;
  values.collect(inputs);
  ShardingSpec spec = unsplit->spec();
  spec.split = split;
  const Shape shape = split.slice_shape();
  const auto storage = c10::make_intrusive<ManagedStorage>(
      Recipe(values.dtype(), element_count(shape), slice_op(values, split)), shape,
      unsplit->device(), spec);
  parameter.set_data(storage->make_tensor());
  ShardedParameter& own = storage->make_sharded(parameter, spec, unsplit->id());
  storage->refresh(parameter);
  if (had_shard) {
    materialize(std::array{own.share()});  // This frees the gathered copy of the unsplit values.
  } else if (!inputs.values.empty()) {
    note_held_values(own, static_cast<int64_t>(unsplit->storage().nbytes()));
  }
}

}  // namespace zeroshard
