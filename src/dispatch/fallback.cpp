// The library's one dispatcher fallback. It sees every operation on a tensor with a ManagedStorage,
// and every operation of a thread that is inside a scope. It runs before autograd does, so it sees
// `linear` or `lstm` as one call, before they are decomposed. Start reading at `intercept`.

#include <ATen/ATen.h>
#include <torch/library.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "dispatch/adopt.h"
#include "dispatch/record.h"
#include "dispatch/scope.h"
#include "parameter/guarded_region.h"
#include "parameter/init_ops.h"
#include "parameter/materialize.h"
#include "parameter/unshard.h"

namespace zeroshard {
namespace {

using Kind = Operator::Kind;

/// Throws if the call may not write to `parameter`.
void check_write(const Call& call, ShardedParameter& parameter) {
  const std::string& op = call.op.schema().name();
  if (parameter.has_writable_guard()) return;
  if (parameter.is_guarded()) {
    parameter.note_refused_write();
    refuse_guarded_write(parameter.label());
  }
  if (parameter.owner() != nullptr) {
    fail(op, " writes to ", parameter.label(),
         ", which an engine owns. The engine replaces torch::optim "
         "optimizers. For other changes, use a writable zs::GatheredParameters guard.");
  }
  // Look for a gradient on the parameter itself. An optimizer may write through `data()`, which is
  // another tensor and has no gradient.
  const at::Tensor leaf = parameter.storage().main_tensor();
  if (leaf.defined() && leaf.is_leaf() && leaf.grad().defined()) {
    fail(op, " writes to ", parameter.label(),
         ", which is sharded and has a gradient that was not "
         "averaged over the ranks. Train with zs::Engine, and not with a torch::optim optimizer. "
         "To re-initialize it, reset its gradient first.");
  }
}

/// A constructor that was written for the CPU makes its other tensors there, and would copy them
/// into a parameter that now lives on a GPU.
void move_host_arguments(const Call& call, at::Device device) {
  if (device.is_cpu() || Scope::current() == nullptr) return;
  const PlainTensors plain;
  for (c10::IValue& value : call.arguments()) {
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_cpu() &&
        value.toTensor().dim() > 0) {
      value = value.toTensor().to(device);
    }
  }
}

/// Gives every managed argument its data, and runs the operator. If the operator writes to a
/// parameter that no GatheredParameters guard holds, the new values then go to the shards.
void run_with_data(const Call& call) {
  c10::SmallVector<ParameterPtr, 4> parameters;
  c10::SmallVector<ParameterPtr, 1> written;
  for (const auto& [tensor, storage, argument] : call.managed) {
    storage->materialize_if_deferred();
    ShardedParameter* parameter = storage->parameter();
    if (parameter == nullptr) {
      // A tensor whose data is first used outside all scopes is a buffer or an input.
      if (Scope::enclosing() == nullptr) storage->rule_out_parameter();
      continue;
    }
    parameters.push_back(parameter->share());
    if (!parameter->is_guarded() && call.writes(argument)) written.push_back(parameter->share());
  }
  if (parameters.empty()) return call.run();
  for (const ParameterPtr& parameter : written) {
    if (!parameter->spec().split) continue;
    fail(call.op.schema().name(), " would write to one slice of ", parameter->label(),
         " as if it were the whole. Initialize it before it is split, or write the slice inside a "
         "writable zs::GatheredParameters guard.");
  }
  if (!written.empty()) move_host_arguments(call, written.front()->device());
  {
    const UnshardGuard unsharded = UnshardGuard::for_operation(parameters);
    call.run();
    const PlainTensors plain;
    for (const ParameterPtr& parameter : written)
      parameter->record(Region({0, parameter->numel()}), values_op(parameter->unsharded()));
  }
  materialize(written);
}

/// `tensor.set_data(replacement)` is about to run, as in `Module::to`. If `tensor` is sharded, this
/// shards `replacement` under the same ID, so that the parameter stays sharded.
void before_set_data(const at::Tensor& tensor, const at::Tensor& replacement) {
  const ShardedParameter* old = ShardedParameter::of(tensor);
  if (old == nullptr || ShardedParameter::of(replacement) == old) return;
  if (old->owner() != nullptr || old->is_open()) {
    fail("set_data or Module::to would replace ", old->label(),
         " while an engine or a guard holds "
         "it. Convert the model first, or choose the precision in the config.");
  }
  if (!replacement.is_floating_point() ||
      (replacement.device() != old->device() && !replacement.is_cpu())) {
    fail(old->label(), " is sharded on ", old->device(), " and cannot become a ",
         replacement.scalar_type(), " tensor on ", replacement.device(),
         ". Choose the device when you open the zs::ZeroInit scope.");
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

/// `set_` would give a parameter another storage, as `torch::load` does, or would alias a storage
/// that has no data. Finishes such a call with `copy_` or `set_data`, and returns whether it did.
bool set_as_copy(const Call& call) {
  const at::Tensor self = call.named("self").toTensor();
  const c10::IValue& source = call.named("source");
  const bool whole_tensor = source.isTensor() && call.arguments().size() == 2;
  if (whole_tensor && ShardedParameter::of(source.toTensor()) != nullptr) {
    self.set_data(source.toTensor());
  } else if (const ShardedParameter* parameter = ShardedParameter::of(self)) {
    if (!whole_tensor || source.toTensor().sizes() != self.sizes()) {
      fail("set_ cannot give ", parameter->label(), ", of shape ", self.sizes(),
           ", another shape or a raw storage. Use copy_ with a tensor of the same shape.");
    }
    self.copy_(source.toTensor());
  } else {
    return false;
  }
  call.finish(self);
  return true;
}

void refuse_reshaping(const Call& call) {
  const at::Tensor& self = call.named("self").toTensor();
  const ShardedParameter* parameter = ShardedParameter::of(self);
  if (parameter == nullptr) return;
  const c10::IValue& size = call.named("size");
  if (size.isList() && size.toIntVector() == self.sizes()) return;
  fail(call.op.schema().name(), " cannot change the size or element type of ", parameter->label(),
       ", which is sharded. Apply it to a clone.");
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Call call(op, keys, *stack);
  for (const Call::Managed& managed : call.managed)
    recognize_parameter(managed.tensor, *managed.storage);

  const Kind kind = call.traits.kind;
  if (kind == Kind::kFactory) {
    const ShardingSpec* spec = Scope::current();
    if (spec == nullptr || !defer_factory(call, *spec)) call.run();
    return;
  }
  if (call.managed.empty() || kind == Kind::kIgnoresData) {
    call.run();
    return watch_result(call);
  }
  if (kind == Kind::kDecomposes) return call.decompose();
  if (kind == Kind::kSetData) {
    before_set_data(call.arguments()[0].toTensor(), call.arguments()[1].toTensor());
    return call.run();
  }
  // Answer no, because cuDNN would copy all of a recurrent module's weights into one full buffer.
  if (kind == Kind::kCudnnProbe && call.managed.front().storage->parameter() != nullptr)
    return call.finish(false);
  if (kind == Kind::kSet && set_as_copy(call)) return;
  if (kind == Kind::kResize || kind == Kind::kReinterpret) refuse_reshaping(call);

  for (const auto& [tensor, storage, argument] : call.managed) {
    if (storage->kind() == ManagedStorage::Kind::kGradientMarker) {
      fail(op.schema().name(), " uses the gradient of ", storage->marked_name(),
           ", which an engine holds in shards. The engine replaces torch::optim optimizers and "
           "clip_grad_norm_. Call engine.backward(loss), and read it with engine.gradient().");
    }
    if (storage->parameter() != nullptr && call.writes(argument))
      check_write(call, *storage->parameter());
  }
  if (record_write(call) || defer_result(call)) return;
  run_with_data(call);
  watch_result(call);
}

// The fallback is never unregistered, so that managed tensors work until the process has exited.
[[maybe_unused]] const torch::Library* const kRegistration = [] {
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kDispatchKey)) {
    fail("the dispatch key ", kDispatchKey,
         " is taken, by a second copy of zeroshard or by torchdistx. "
         "Link one shared libzeroshard.");
  }
  auto* library = new torch::Library(torch::Library::IMPL, "_", kDispatchKey, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
  return library;
}();

}  // namespace
}  // namespace zeroshard
