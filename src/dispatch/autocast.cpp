#include "dispatch/autocast.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>

#include "dispatch/scope.h"

namespace zeroshard {
namespace {

// Whether this thread is in autocast's kernel. The program's own casts must stay real copies.
thread_local bool in_autocast = false;

struct LazyCast : torch::autograd::Function<LazyCast> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& weight,
                            at::ScalarType dtype) {
    return ManagedStorage::make_lazy_cast(weight, dtype);
  }
  // Autograd converts the gradient to the weight's dtype.
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 torch::autograd::variable_list gradients) {
    return {gradients[0], at::Tensor()};
  }
};

/// Whether the argument is a weight that a rank holds whole only for a moment.
bool is_resharded(const Call::Managed& argument) {
  const ShardedParameter* parameter = argument.storage->parameter();
  return parameter != nullptr && argument.storage->is_shown_by(argument.tensor) &&
         parameter->residency() != ShardedParameter::Residency::kPersistent;
}

}  // namespace

bool run_under_autocast(const Call& call) {
  const auto weight = std::ranges::find_if(call.managed, is_resharded);
  if (weight == call.managed.end()) return false;
  if (in_autocast) {
    const auto dtype = call.named("dtype").toOptional<at::ScalarType>();
    if (call.traits.kind != Operator::Kind::kConvert || !dtype || weight->tensor.numel() == 0)
      return false;
    call.finish(LazyCast::apply(weight->tensor, *dtype));
    return true;
  }
  const at::DeviceType type = weight->tensor.device().type();
  if (call.traits.written != 0 || !at::autocast::is_autocast_enabled(type) ||
      !call.op.hasKernelForDispatchKey(
          at::autocast::get_autocast_dispatch_key_from_device_type(type)))
    return false;
  const Scope pause(std::nullopt);
  in_autocast = true;
  const auto leave = c10::make_scope_exit([] { in_autocast = false; });
  call.decompose();
  return true;
}

}  // namespace zeroshard
