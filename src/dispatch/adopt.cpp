#include "dispatch/adopt.h"

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "dispatch/scope.h"
#include "parameter/init_ops.h"
#include "parameter/materialize.h"

namespace zeroshard {
namespace {

ParameterPtr shard_in_place(ManagedStorage& storage, const at::Tensor& tensor,
                            const ShardingSpec& spec, std::optional<int64_t> id) {
  const bool had_data = storage.kind() == ManagedStorage::Kind::kOrdinary;
  ShardedParameter& parameter = storage.make_sharded(tensor, spec, id);
  storage.refresh(tensor);
  if (had_data) note_held_values(parameter, static_cast<int64_t>(storage.nbytes()));
  return parameter.share();
}

/// A contiguous tensor with the values of `tensor`. Materializing receives rank 0's values into the
/// result, so nothing else may use the result's memory.
at::Tensor private_values(const at::Tensor& tensor) {
  if (ManagedStorage::of(tensor) != nullptr) {
    // The copy goes through the fallback, which gathers or materializes the data.
    const c10::NoGradGuard no_grad;
    const Scope pause(std::nullopt);
    return at::empty(tensor.sizes(), tensor.options()).copy_(tensor);
  }
  const PlainTensors plain;
  // A storage that cannot be resized is over the caller's own memory, as after `from_blob`.
  const bool shared = tensor.storage().use_count() > 1 || !tensor.storage().resizable();
  return shared ? tensor.tensor_data().clone(at::MemoryFormat::Contiguous)
                : tensor.tensor_data().contiguous();
}

}  // namespace

bool is_parameter(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.requires_grad() || !tensor.is_leaf()) return false;
  // A view taken under NoGradGuard is a leaf too, and inherits requires_grad from its base.
  return !tensor.is_view() || !tensor._base().requires_grad();
}

void shard_if_parameter(ManagedStorage& storage, const at::Tensor& tensor) {
  if (storage.may_become_parameter() && ManagedStorage::of(tensor) == &storage &&
      storage.is_shown_by(tensor) && is_parameter(tensor)) {
    shard_in_place(storage, tensor, storage.spec(), std::nullopt);
  }
}

ParameterPtr adopt(const at::Tensor& tensor, const ShardingSpec& spec, std::optional<int64_t> id) {
  ManagedStorage* storage = ManagedStorage::of(tensor);
  ShardedParameter* earlier = ShardedParameter::of(tensor);
  if (storage != nullptr && storage->is_filled_by(tensor)) {
    if (earlier == nullptr) return shard_in_place(*storage, tensor, spec, id);
    change_shape(*earlier, tensor.sizes().vec());
    return earlier->share();
  }
  if (earlier != nullptr && earlier->spec().split) {
    fail(earlier->label(),
         " was transposed or resized after it was split. Change its shape first.");
  }

  // The tensor is ordinary, or is a transposed or partial view, so it needs a new storage.
  if (earlier != nullptr && !id && tensor.numel() == earlier->numel()) id = earlier->id();
  const at::Tensor values = private_values(tensor);
  const PlainTensors plain;
  const auto adopted = c10::make_intrusive<ManagedStorage>(
      Recipe(values.scalar_type(), values.numel(), values_op(values)), tensor.sizes().vec(),
      values.device(), spec);
  ShardedParameter& parameter = adopted->make_sharded(tensor, spec, id);
  tensor.set_data(adopted->make_tensor());
  note_held_values(parameter, static_cast<int64_t>(values.nbytes()));
  return parameter.share();
}

}  // namespace zeroshard
