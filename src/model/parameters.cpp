#include <zeroshard/parameters.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "dispatch/scope.h"
#include "model/shard_model.h"
#include "parameter/materialize.h"

namespace zeroshard {

std::optional<ShardInfo> info(const at::Tensor& tensor) {
  if (ManagedStorage* storage = ManagedStorage::of(tensor)) recognize_parameter(tensor, *storage);
  const ShardedParameter* parameter = ShardedParameter::of(tensor);
  if (parameter == nullptr) return std::nullopt;
  // An unsplit parameter may have been reshaped in place since it was sharded.
  const at::Tensor main = parameter->storage().main_tensor();
  const bool follows_tensor =
      !parameter->spec().split && main.defined() && parameter->storage().is_filled_by(main);
  const auto& encoding = parameter->spec().encoding;
  const int64_t count = parameter->range().size();
  return ShardInfo{
      .id = parameter->id(),
      .offset = parameter->range().begin,
      .numel = count,
      .unsplit_shape = follows_tensor ? main.sizes().vec() : parameter->layout().slice().shape,
      .bytes = encoding ? encoding->bytes_for(count)
                        : count * static_cast<int64_t>(at::elementSize(parameter->dtype()))};
}

at::Tensor local_shard(const at::Tensor& parameter) {
  if (!info(parameter)) {
    fail(
        "local_shard needs a sharded parameter, but this tensor is ordinary. Build it under "
        "ZeroInit, or call shard()(module).");
  }
  const ParameterPtr sharded = ShardedParameter::of(parameter)->share();
  materialize(std::array{sharded});
  const PlainTensors plain;
  return sharded->shard().load().to(sharded->dtype());
}

void shard(ModuleRef module) { shard_model(view_of(module.get())); }

}  // namespace zeroshard
