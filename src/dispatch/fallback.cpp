// The library's one dispatcher fallback. It sees every operation on a tensor with a ManagedStorage,
// and every operation of a thread that is inside a scope. It runs before autograd does, so it sees
// `linear` or `lstm` as one call, before they are decomposed. Start reading at `intercept`.

#include "dispatch/fallback.h"

#include <list>

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "dispatch/adapted.h"
#include "dispatch/autocast.h"
#include "dispatch/combine.h"
#include "dispatch/gradients.h"
#include "dispatch/record.h"
#include "dispatch/reshape.h"
#include "dispatch/scope.h"
#include "parameter/guarded_region.h"
#include "parameter/init_ops.h"
#include "parameter/materialize.h"
#include "parameter/owner.h"
#include "parameter/unshard.h"

namespace zeroshard {
namespace {

using Kind = Operator::Kind;

/// Throws if the call may not write to `parameter`.
void check_write(const Call& call, ShardedParameter& parameter) {
  const std::string& op = call.op.schema().name();
  if (parameter.guards().any_writable()) return;
  if (parameter.guards().any()) {
    parameter.guards().note_refused_write();
    refuse_guarded_write(parameter.label());
  }
  if (ParameterOwner* owner = parameter.owner()) return owner->check_write(parameter, op);
  // Look for a gradient on the parameter itself. An optimizer may write through `data()`, which is
  // another tensor and has no gradient.
  const at::Tensor leaf = parameter.storage().main_tensor();
  if (leaf.defined() && leaf.is_leaf() && leaf.grad().defined()) {
    fail(op, " writes to ", parameter.label(),
         ", which is sharded and has a gradient that was not "
         "averaged over the ranks. Wrap your optimizer in zeroshard's Optimizer, or use an Engine. "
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

void note_copy(const Call& call) {
  const at::Tensor& target = call.named("self").toTensor();
  ShardedParameter* parameter = ShardedParameter::of(target);
  if (parameter == nullptr || !parameter->keeps_unrounded()) return;
  if ((parameter->guards().any_writable() || parameter->owner() != nullptr) &&
      parameter->storage().is_shown_by(target))
    parameter->guards().note_copy(target, call.named("src").toTensor(), parameter->numel());
}

bool is_lazy_cast(const ManagedStorage& storage) {
  return storage.kind() == ManagedStorage::Kind::kLazyCast;
}

/// Runs a call whose parameters are open.
void run_with_casts(const Call& call) {
  std::list<ManagedStorage::Shown> casts;
  for (const Call::Managed& managed : call.managed) {
    if (is_lazy_cast(*managed.storage)) casts.emplace_back(*managed.storage);
  }
  call.run();
}

/// Runs a call that writes to open parameters of an engine, and returns their new values. They keep
/// the old ones, which other ranks may still need.
std::vector<at::Tensor> run_on_copies(const Call& call, Parameters owned) {
  const auto copy_all = [&] {
    const PlainTensors plain;
    std::vector<at::Tensor> copies;
    for (const ParameterPtr& parameter : owned) copies.push_back(parameter->unsharded().clone());
    return copies;
  };
  const auto restore = c10::make_scope_exit([&, before = copy_all()] {
    const PlainTensors plain;
    for (size_t i = 0; i < owned.size(); ++i) owned[i]->unsharded().copy_(before[i]);
  });
  run_with_casts(call);
  return copy_all();
}

/// Gives every managed argument its data, and runs the operator. If the operator writes to a
/// parameter that no GatheredParameters guard holds, the new values then go to the shards.
void run_with_data(const Call& call) {
  c10::SmallVector<ParameterPtr, 4> parameters;
  c10::SmallVector<ParameterPtr, 1> written;
  for (const auto& [tensor, storage, argument] : call.managed) {
    storage->materialize_if_deferred();
    ShardedParameter* parameter = storage->parameter();
    if (is_lazy_cast(*storage)) parameter = ShardedParameter::of(storage->cast_source());
    if (parameter == nullptr) {
      // A tensor whose data is first used outside all scopes is a buffer or an input.
      if (Scope::enclosing() == nullptr) storage->rule_out_parameter();
      continue;
    }
    parameters.push_back(parameter->share());
    if (!parameter->guards().any() && call.writes(argument)) written.push_back(parameter->share());
  }
  if (parameters.empty()) return run_with_casts(call);
  for (const ParameterPtr& parameter : written) {
    if (!parameter->spec().split) continue;
    fail(call.op.schema().name(), " would write to one slice of ", parameter->label(),
         " as if it were the whole. Initialize it before it is split, or write the slice inside a "
         "writable GatheredParameters guard.");
  }
  if (!written.empty()) move_host_arguments(call, written.front()->device());
  // Ranks may have inputs of different shapes. If that changes how often backward reads the
  // weights, backward must gather them once for the whole call.
  std::vector<ParameterPtr> in_region;
  if (call.traits.backward_varies && call.differentiable())
    std::ranges::remove_copy_if(parameters, std::back_inserter(in_region),
                                &ShardedParameter::is_open);
  const auto owned = std::ranges::stable_partition(written, std::not_fn(&ShardedParameter::owner));
  const Parameters unowned(written.begin(), owned.begin());
  std::vector<at::Tensor> new_values;
  const auto region = in_region.empty() ? std::nullopt : std::optional(GuardedRegionStart());
  {
    const UnshardGuard unsharded = UnshardGuard::for_operation(parameters);
    if (call.traits.kind == Kind::kCopy) note_copy(call);
    if (owned.empty()) {
      run_with_casts(call);
    } else {
      new_values = run_on_copies(call, owned);
    }
    if (region) region->end(in_region);
    const PlainTensors plain;
    for (const ParameterPtr& parameter : unowned)
      parameter->record(Region({0, parameter->numel()}), values_op(parameter->unsharded()));
  }
  materialize(unowned);
  for (size_t i = 0; i < new_values.size(); ++i) {
    ShardedParameter& parameter = *owned[static_cast<ptrdiff_t>(i)];
    parameter.owner()->write(parameter, std::move(new_values[i]), parameter.guards().take_copies());
  }
}

/// Once an engine is training, a tensor that is made in a scope and requires grad may be an input
/// or an activation. It is taken for a parameter if it is initialized, as a module's parameters
/// are. If it is read first, it stays this rank's own.
bool is_input_of_training(const Call& call, const Call::Managed& argument) {
  ManagedStorage& storage = *argument.storage;
  if (!storage.may_become_parameter() || !storage.spec().groups->mesh.is_training() ||
      call.writes(argument.argument))
    return false;
  const Kind kind = call.traits.kind;
  const bool reads =
      kind != Kind::kIgnoresData && kind != Kind::kDecomposes && kind != Kind::kFactory;
  if (reads && argument.tensor.requires_grad()) storage.rule_out_parameter();
  return true;
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Call call(op, keys, *stack);
  for (const Call::Managed& managed : call.managed) {
    if (!is_input_of_training(call, managed)) recognize_parameter(managed.tensor, *managed.storage);
  }

  const Kind kind = call.resolves_view() ? Kind::kReadsData : call.traits.kind;
  if (kind == Kind::kFactory) {
    const ShardingSpec* spec = Scope::current();
    if (spec == nullptr || !defer_factory(call, *spec)) call.run();
    return;
  }
  // accelerate's `init_empty_weights` moves every new parameter to the meta device.
  const bool drops_data = kind == Kind::kConvert && call.named("device").isDevice() &&
                          call.named("device").toDevice().is_meta();
  if (call.managed.empty() || kind == Kind::kIgnoresData || drops_data) {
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
  if (kind == Kind::kSet && run_set(call)) return;
  if (kind == Kind::kResize && run_resize(call)) return;
  if (kind == Kind::kReinterpret) return run_reinterpret(call);
  if (run_with_adapters(call)) return;
  const bool has_gradient = std::ranges::any_of(
      call.managed, [](const Call::Managed& each) { return each.storage->gradient() != nullptr; });
  if (!has_gradient && kind == Kind::kJoin && defer_join(call)) return;
  if (!has_gradient && kind == Kind::kEqual && compare_recipes(call)) return;

  for (const auto& [tensor, storage, argument] : call.managed) {
    if (storage->parameter() != nullptr && call.writes(argument))
      check_write(call, *storage->parameter());
  }
  if (has_gradient) return run_on_gradients(call, run_with_data);
  if (run_under_autocast(call) || record_write(call) || defer_result(call)) return;
  run_with_data(call);
  watch_result(call);
}

std::atomic<void (*)(const Error&)> rethrow_error = nullptr;

void fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
              torch::jit::Stack* stack) try {
  intercept(op, keys, stack);
} catch (const Error& error) {
  if (const auto rethrow = rethrow_error.load()) rethrow(error);
  throw;
}

// The fallback is never unregistered, so that managed tensors work until the process has exited.
[[maybe_unused]] const torch::Library* const kRegistration = [] {
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kDispatchKey)) {
    fail("the dispatch key ", kDispatchKey,
         " is taken, by a second copy of zeroshard or by torchdistx. "
         "Link one shared libzeroshard.");
  }
  auto* library = new torch::Library(torch::Library::IMPL, "_", kDispatchKey, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
  return library;
}();

}  // namespace

void rethrow_operation_errors_with(void (*rethrow)(const Error&)) { rethrow_error = rethrow; }

}  // namespace zeroshard
