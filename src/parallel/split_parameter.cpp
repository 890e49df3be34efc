#include <zeroshard/tensor_parallel.h>

#include "base/plain_tensors.h"
#include "dispatch/scope.h"
#include "parameter/init_ops.h"
#include "parameter/unshard.h"

namespace zeroshard {

void split_parameter(const at::Tensor& parameter, int64_t dim, int64_t fused) {
  const ShardingSpec* scope = Scope::current();
  if (scope == nullptr || scope->groups->tensor.size() == 1) return;
  const Group& ranks = scope->groups->tensor;
  const auto known = info(parameter);
  const Split split{known ? known->unsplit_shape : parameter.sizes().vec(),
                    at::maybe_wrap_dim(dim, parameter.dim()), fused, ranks.size(), ranks.rank()};
  if (known && Page::of(parameter)->home.split == split) return;  // It is tied to an earlier layer.
  if (split.shape.empty() || parameter.numel() == 0 || fused < 1 ||
      split.shape[split.dim] % fused != 0 || split.shape[split.dim] / fused < split.ranks) {
    fail("dimension ", dim, " of a parameter of shape ", at::IntArrayRef(split.shape), " in ",
         fused, " fused parts cannot be split among ", split.ranks,
         " ranks. Give equal parts, and no more tensor-parallel ranks than a part has entries.");
  }
  const bool has_views = parameter.storage().use_count() > 1;
  const PagePtr unsplit = adopt(parameter, *scope);
  if (has_views || unsplit->home.split || unsplit->owner != nullptr || unsplit->is_open() ||
      &unsplit->home.groups->mesh != &scope->groups->mesh) {
    fail(
        unsplit->label(),
        " cannot be split: it is split another way, has a view, is held by an "
        "engine or a guard, or was built on another mesh. Split it right after it is initialized.");
  }

  const PlainTensors plain;
  Recipe values = unsplit->recipe;
  const bool had_shard = unsplit->shard.defined();
  if (had_shard) {
    settle(std::array{unsplit});
    const at::Tensor held = gather_whole(*unsplit, unsplit->shard, unsplit->label());
    values = Recipe(values.dtype(), values.numel(),
                    read_op("its earlier values", [held](const at::Tensor& out, int64_t first) {
                      out.copy_(held.narrow(0, first, out.numel()));
                    }));
  }
  RankInputs inputs;
  values.collect(inputs);
  ShardingSpec home = unsplit->home;
  home.split = split;
  const Shape shape = split.slice_shape();
  const auto page = c10::make_intrusive<Page>(
      Page::Kind::kDeferred, Recipe(values.dtype(), element_count(shape), slice_op(values, split)),
      shape, unsplit->device(), home);
  page->first_tensor = parameter.getIntrusivePtr();
  page->make_sharded(unsplit->id);
  parameter.set_data(page->make_tensor());
  if (had_shard) {
    settle(std::array{page});
  } else if (!inputs.values.empty()) {
    note_held_values(*page, static_cast<int64_t>(unsplit->nbytes()));
  }
}

}  // namespace zeroshard
