#include "dispatch/reshape.h"

#include <ATen/ATen.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "dispatch/adopt.h"
#include "dispatch/scope.h"

namespace zeroshard {
namespace {

/// The sharded parameter that `tensor` is. Null if `tensor` is only a view or an alias of one,
/// because pointing such a tensor elsewhere leaves the parameter as it is.
ShardedParameter* parameter_itself(const at::Tensor& tensor) {
  ShardedParameter* parameter = ShardedParameter::of(tensor);
  if (parameter == nullptr) return nullptr;
  return tensor.is_same(parameter->storage().main_tensor()) || is_parameter(tensor) ? parameter
                                                                                    : nullptr;
}

}  // namespace

void before_set_data(const at::Tensor& tensor, const at::Tensor& replacement) {
  const ShardedParameter* old = parameter_itself(tensor);
  if (old == nullptr || ShardedParameter::of(replacement) == old) return;
  // The guard takes the new values when it ends.
  if (old->guards().any_writable() && tensor.is_same(old->storage().main_tensor()) &&
      replacement.sizes() == old->shape() && ShardedParameter::of(replacement) == nullptr)
    return;
  if (old->owner() != nullptr || old->is_open()) {
    fail("set_data or Module::to would replace ", old->label(),
         " while an engine or a guard holds it. Convert or resize the model before you make the "
         "engine. To only change the precision, set it in the config.");
  }
  if (old->storage().adapter() != nullptr) {
    fail("set_data or Module::to would replace ", old->label(),
         ", which has a LoRA adapter. Convert the model before you add the adapters.");
  }
  if (!replacement.is_floating_point() ||
      (replacement.device() != old->device() && !replacement.is_cpu())) {
    fail(old->label(), " is sharded on ", old->device(), " and cannot become a ",
         replacement.scalar_type(), " tensor on ", replacement.device(),
         ". Choose the device when you open the ZeroInit scope.");
  }
  if (old->spec().split && replacement.sizes() != old->shape()) {
    fail(old->label(), " is split, and set_data cannot give it another shape. Do that first.");
  }
  ShardingSpec spec = old->spec();
  spec.dtype = replacement.scalar_type();
  const ParameterPtr adopted = adopt(replacement, spec, old->id());
  // The IDs differ if `replacement` is another parameter, to which `tensor` is now being tied.
  if (adopted->id() == old->id()) adopted->storage().set_main_tensor(tensor);
}

bool run_set(const Call& call) {
  const at::Tensor self = call.named("self").toTensor();
  const c10::IValue& source = call.named("source");
  const bool whole_tensor = source.isTensor() && call.arguments().size() == 2;
  if (whole_tensor && ShardedParameter::of(source.toTensor()) != nullptr) {
    // `set_` would share the storage without the dispatch key, and so without a way to its data.
    self.set_data(source.toTensor());
  } else if (ShardedParameter::of(self) == nullptr) {
    return false;
  } else if (source.isStorage() && call.arguments().size() == 2 &&
             parameter_itself(self) == nullptr && ManagedStorage::of(self)->is_filled_by(self)) {
    fail("set_ with a raw storage would change only this alias of ",
         ShardedParameter::of(self)->label(),
         ", and not the parameter. Use copy_ to write the parameter, or make a new tensor.");
  } else if (parameter_itself(self) == nullptr) {
    for (const Call::Managed& managed : call.managed) managed.storage->materialize_if_deferred();
    // LibTorch would read the old storage's data pointer, so take the view off that storage first.
    const PlainTensors plain;
    const at::Tensor nothing = at::empty({0}, self.options());
    nothing._set_neg(self.is_neg());
    nothing._set_conj(self.is_conj());
    self.set_data(nothing);
    call.run();
    return true;
  } else if (whole_tensor && source.toTensor().sizes() == self.sizes()) {
    self.copy_(source.toTensor());
  } else {
    // Let LibTorch build the new tensor, and then shard a copy of it in the parameter's place.
    const Scope pause(std::nullopt);
    for (const Call::Managed& managed : call.managed) managed.storage->materialize_if_deferred();
    call.arguments()[0] =
        at::empty({0}, whole_tensor ? source.toTensor().options() : self.options());
    call.run();
    self.set_data(call.result().toTensor().clone());
    call.result() = self;
    return true;
  }
  call.finish(self);
  return true;
}

bool run_resize(const Call& call) {
  const at::Tensor self = call.named("self").toTensor();
  const ShardedParameter* parameter = ShardedParameter::of(self);
  if (parameter == nullptr) return false;
  const c10::IValue& size = call.named("size");
  const Shape shape =
      size.isList() ? size.toIntVector() : call.named("the_template").toTensor().sizes().vec();
  const auto needed =
      static_cast<size_t>(self.storage_offset() + element_count(shape)) * self.itemsize();
  // Within the storage, only the tensor's sizes change. LibTorch refuses if the tensor requires
  // grad.
  if (needed <= self.storage().nbytes() || self.requires_grad()) {
    call.run();
    return true;
  }
  if (parameter_itself(self) == nullptr) {
    fail(
        call.op.schema().name(), " cannot enlarge ", parameter->label(),
        ", which is sharded, through a view. Resize the parameter itself, or a clone of the view.");
  }
  const Scope pause(std::nullopt);
  const at::Tensor enlarged = at::zeros({element_count(shape)}, self.options());
  enlarged.narrow(0, 0, parameter->numel()).copy_(parameter->storage().make_tensor().view(-1));
  self.set_data(enlarged.view(shape));
  call.finish(self);
  return true;
}

void run_reinterpret(const Call& call) {
  const ManagedStorage& storage = *call.managed.front().storage;
  const at::ScalarType dtype = call.named("dtype").toScalarType();
  if (storage.parameter() != nullptr && storage.was_converted_from(dtype)) {
    fail(storage.parameter()->label(), " was converted from ", dtype, " to ", storage.dtype(),
         ", and its bytes cannot be viewed as ", dtype, " again. Take the view of a clone.");
  }
  call.run();
}

}  // namespace zeroshard
