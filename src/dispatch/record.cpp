#include "dispatch/record.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/plain_tensors.h"
#include "dispatch/scope.h"
#include "parameter/init_ops.h"
#include "parameter/materialize.h"

namespace zeroshard {
namespace {

using Kind = Operator::Kind;
using Fill = Operator::Fill;

bool is_recordable(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf ||
         dtype == at::kBFloat16;
}

Region region_of(const at::Tensor& view) {
  return {view.storage_offset(), view.sizes(), view.strides()};
}

bool has_local_data(const at::Tensor& tensor) {
  const ManagedStorage* storage = ManagedStorage::of(tensor);
  return storage == nullptr || storage->kind() == ManagedStorage::Kind::kOrdinary;
}

bool is_plain_scalar(const at::Tensor& tensor) {
  return tensor.dim() == 0 && !tensor.is_complex() && has_local_data(tensor);
}

InitOpPtr fill_op(const Call& call) {
  const auto number = [&](const char* name, double fallback) {
    return call.named(name).isNone() ? fallback : call.named(name).toDouble();
  };
  const auto generator = call.named("generator").toOptional<at::Generator>();
  switch (call.traits.fill) {
    case Fill::kUniform:
      return uniform_op(number("from", 0), number("to", 1), generator);
    case Fill::kNormal:
      return normal_op(number("mean", 0), number("std", 1), generator);
    case Fill::kConstant: {
      const c10::IValue& value =
          call.named(call.traits.kind == Kind::kFactory ? "fill_value" : "value");
      return constant_op(value.isTensor() ? value.toTensor().item() : value.toScalar());
    }
    default:
      return constant_op(call.traits.fill == Fill::kOnes ? 1 : 0);
  }
}

void record_fill(const Call& call, ManagedStorage& storage, const at::Tensor& view) {
  if (call.traits.fill == Fill::kNone) return;
  InitOpPtr op = fill_op(call);
  // A slice takes its part of a fill of the unsplit tensor, so that splitting changes no value.
  if (const auto& split = storage.spec().split; split && storage.parameter() != nullptr) {
    op = slice_op(Recipe(storage.dtype(), element_count(split->shape), std::move(op)), *split);
  }
  storage.record(region_of(view), std::move(op));
  if (call.traits.fill == Fill::kEye) storage.record(region_of(view.diagonal()), constant_op(1));
}

Shape eye_shape(const Call& call) {
  return {call.named("n").toInt(), call.named(call.named("m").isNone() ? "n" : "m").toInt()};
}

bool asks_for_plain_layout(const Call& call) {
  const auto format = call.named("memory_format").toOptional<at::MemoryFormat>();
  return call.named("layout").toOptional<at::Layout>().value_or(at::kStrided) == at::kStrided &&
         !call.named("pin_memory").toOptional<bool>().value_or(false) &&
         call.named("names").isNone() &&
         (!format || format == at::MemoryFormat::Contiguous ||
          format == at::MemoryFormat::Preserve);
}

/// The device that the call names, or else `fallback`. Returns nullopt for a device on which
/// tensors are not deferred, such as the meta device.
std::optional<at::Device> result_device(const Call& call, at::Device fallback) {
  const auto device = call.named("device").toOptional<at::Device>().value_or(fallback);
  if (device.is_cpu()) return at::Device(at::kCPU);
  if (device.is_cuda()) return resolve_device(device);
  return std::nullopt;
}

/// Turns the arguments of a call into the operands of an InitOp. Each method returns nullopt if an
/// argument cannot be an operand, and the call must then run.
struct Operands {
  const at::Tensor& target;  // The tensor that the InitOp writes, or one with the same layout.
  int64_t target_offset;
  bool may_hold_values;    // Whether an operand may be a full-sized copy of an ordinary tensor.
  int64_t held_bytes = 0;  // The size of such copies so far.

  std::optional<Source> source(const at::Tensor& tensor) {
    if (!target.is_contiguous()) return std::nullopt;
    if (is_replayable(tensor) && tensor.sizes() == target.sizes() && tensor.is_contiguous()) {
      return Source{ManagedStorage::of(tensor)->recipe(), tensor.storage_offset() - target_offset};
    }
    if (!may_hold_values || !has_local_data(tensor) || tensor.layout() != at::kStrided ||
        !at::is_expandable_to(tensor.sizes(), target.sizes()) || tensor.is_complex()) {
      return std::nullopt;
    }
    const at::Tensor values = at::empty(target.sizes(), tensor.options()).copy_(tensor);
    held_bytes += static_cast<int64_t>(values.nbytes());
    return Source{Recipe(values.scalar_type(), values.numel(), values_op(values)), -target_offset};
  }

  std::optional<std::vector<Operand>> of(const Call& call) {
    if (std::ranges::any_of(call.arguments(), &c10::IValue::isList)) return std::nullopt;
    std::vector<Operand> operands;
    for (const c10::IValue& value : call.arguments()) {
      if (operands.empty() && call.traits.written != 0) {
        operands.emplace_back(Output{});
      } else if (!value.isTensor() || !value.toTensor().defined()) {
        operands.emplace_back(value);
      } else if (const at::Tensor& tensor = value.toTensor(); is_plain_scalar(tensor)) {
        const at::Tensor copy = at::empty({}, tensor.scalar_type()).copy_(tensor);
        copy.unsafeGetTensorImpl()->set_wrapped_number(
            tensor.unsafeGetTensorImpl()->is_wrapped_number());
        operands.emplace_back(c10::IValue(copy));
      } else if (auto found = source(tensor)) {
        operands.emplace_back(std::move(*found));
      } else {
        return std::nullopt;
      }
    }
    return operands;
  }
};

/// Finds the result's dtype by running the operator on empty tensors. If the arguments are invalid,
/// this also throws LibTorch's error now, at the user's call, and not later when the recipe runs.
/// Returns Undefined if the operator returns its input itself, as `conj_physical` does for real
/// numbers.
at::ScalarType result_dtype(const Call& call, const std::vector<Operand>& operands) {
  torch::jit::Stack stack;
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto* value = std::get_if<c10::IValue>(&operands[i]);
    stack.push_back(
        value != nullptr ? *value : at::empty({0}, call.arguments()[i].toTensor().scalar_type()));
  }
  const torch::jit::Stack inputs = stack;
  call.op.callBoxed(stack);
  const at::Tensor& result = stack.front().toTensor();
  const auto is_result = [&](const c10::IValue& input) {
    return input.isTensor() && input.toTensor().is_same(result);
  };
  return std::ranges::any_of(inputs, is_result) ? at::ScalarType::Undefined : result.scalar_type();
}

InitOpPtr write_op(const Call& call, Operands& operands) {
  if (call.traits.kind == Kind::kCopy) {
    const at::Tensor& from = call.named("src").toTensor();
    if (is_plain_scalar(from)) return constant_op(from.item());
    auto source = operands.source(from);
    return source ? copy_op(std::move(*source)) : nullptr;
  }
  auto found = operands.of(call);
  if (!found) return nullptr;
  result_dtype(call, *found);
  return pointwise_op(call.op, std::move(*found));
}

/// Links a deferred conversion to its parameter in the autograd graph. `Module::to` converts with
/// grad mode on, and that must not gather the parameter.
struct Conversion : torch::autograd::Function<Conversion> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            ManagedStorage* storage) {
    context->saved_data["device"] = input.device();
    return storage->make_tensor();
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list gradients) {
    return {gradients[0].to(context->saved_data["device"].toDevice()), at::Tensor()};
  }
};

}  // namespace

bool is_replayable(const at::Tensor& tensor) {
  const ManagedStorage* storage = ManagedStorage::of(tensor);
  if (storage == nullptr || !storage->is_shown_by(tensor) ||
      storage->recipe().cost() >= Recipe::kLongest)
    return false;
  const ShardedParameter* parameter = storage->parameter();
  if (parameter == nullptr) return storage->kind() == ManagedStorage::Kind::kDeferred;
  return parameter->residency() == ShardedParameter::Residency::kUnmaterialized &&
         parameter->owner() == nullptr;
}

bool defer_factory(const Call& call, const ShardingSpec& spec) {
  const c10::IValue& self = call.named("self");
  const auto like = self.isTensor() ? self.toTensor().options() : at::TensorOptions();
  const c10::IValue& value = call.named("fill_value");
  const auto stated = call.named("dtype").toOptional<at::ScalarType>();
  const at::ScalarType dtype = stated.value_or(c10::typeMetaToScalarType(like.dtype()));
  const bool integral = !stated && !self.isTensor() && !value.isNone() && !value.isDouble();
  const auto device = result_device(call, like.device());
  if (integral || !is_recordable(dtype) || !device || !asks_for_plain_layout(call) ||
      like.layout() != at::kStrided) {
    return false;
  }
  Shape shape;
  if (call.traits.fill == Fill::kEye) {
    shape = eye_shape(call);
  } else if (!call.named("size").isNone()) {
    for (const c10::IValue& size : call.named("size").toListRef()) shape.push_back(size.toInt());
  } else {
    shape = self.toTensor().sizes().vec();
  }
  uint64_t numel = 0;
  const bool impossible = std::ranges::any_of(shape, [](int64_t size) { return size < 0; }) ||
                          c10::safe_multiplies_u64(shape, &numel) || numel > uint64_t{1} << 56;
  if (impossible) return false;  // Let LibTorch run the call, and throw its usual error.

  const PlainTensors plain;
  const auto storage = c10::make_intrusive<ManagedStorage>(
      Recipe(dtype, static_cast<int64_t>(numel)), shape, *device, spec);
  const at::Tensor tensor = storage->make_tensor();
  record_fill(call, *storage, tensor);
  if (storage->numel() <= kLargestEager) storage->materialize_if_deferred();
  Scope::watch(tensor);
  call.finish(tensor);
  return true;
}

bool record_write(const Call& call) {
  const Kind kind = call.traits.kind;
  if (kind != Kind::kInitializer && kind != Kind::kCopy && kind != Kind::kPointwise) return false;
  const auto written = std::ranges::find_if(
      call.managed, [&](const Call::Managed& managed) { return call.writes(managed.argument); });
  if (written == call.managed.end() || call.differentiable()) return false;
  const at::Tensor& target = written->tensor;
  ManagedStorage& storage = *written->storage;
  if (!storage.is_shown_by(target)) return false;
  ShardedParameter* parameter = storage.parameter();
  const bool is_split = storage.spec().split.has_value();
  // A small tensor has its data already. It still takes its random values from a recipe, so that
  // the values of a model do not depend on which of its tensors were deferred.
  const bool small_and_random =
      has_local_data(target) && Scope::current() != nullptr && storage.may_become_parameter() &&
      storage.is_filled_by(target) &&
      (call.traits.fill == Fill::kUniform || call.traits.fill == Fill::kNormal);
  if ((has_local_data(target) && !small_and_random) ||
      (parameter != nullptr && (parameter->guards().any() || parameter->owner() != nullptr)) ||
      !region_of(target).regular() || !is_recordable(storage.dtype())) {
    return false;
  }
  // Only a write to all of a slice means the same as it would on the unsplit tensor.
  if (is_split && (!storage.is_filled_by(target) || call.traits.fill == Fill::kEye)) return false;
  const c10::IValue& value = call.named("value");
  if (kind == Kind::kInitializer &&
      ((value.isTensor() && !is_plain_scalar(value.toTensor())) ||
       (call.traits.fill == Fill::kEye && target.sizes() != eye_shape(call)))) {
    return false;
  }
  if (storage.recipe().cost() >= Recipe::kLongest) {
    if (parameter == nullptr) return false;
    materialize(std::array{parameter->share()});
  }

  const PlainTensors plain;
  Operands operands{target, target.storage_offset(), parameter != nullptr && !is_split};
  if (small_and_random) {
    Recipe(storage.dtype(), storage.numel(), fill_op(call)).evaluate(target.view(-1), 0);
  } else if (kind == Kind::kInitializer) {
    record_fill(call, storage, target);
  } else if (const InitOpPtr op = write_op(call, operands)) {
    storage.record(region_of(target), op);
  } else {
    return false;
  }
  target.unsafeGetTensorImpl()->bump_version();
  if (operands.held_bytes > 0) note_held_values(*parameter, operands.held_bytes);
  call.finish(target);
  return true;
}

bool defer_result(const Call& call) {
  const bool converts = call.traits.kind == Kind::kConvert;
  if ((!converts && call.traits.kind != Kind::kPointwise) || call.traits.written != 0) return false;
  // The result takes its shape from the first argument that has no data yet.
  const auto input = std::ranges::find_if(
      call.managed, [](const Call::Managed& managed) { return is_replayable(managed.tensor); });
  if (input == call.managed.end()) return false;
  // A published model's codes can be kept only as long as they have not been read.
  if (input->tensor.numel() <= kLargestEager && !(converts && input->storage->recipe().codes()))
    return false;
  // Outside a scope a result must have data. The exception is the conversion that `Module::to`
  // makes, whose result becomes the parameter.
  const bool module_to = converts && !call.named("dtype").isNone() && input->tensor.is_leaf() &&
                         input->storage->is_filled_by(input->tensor) &&
                         input->tensor.is_same(input->storage->main_tensor());
  // Printing converts a tensor to fp64 on the CPU, and then reads the result's memory directly.
  if (converts && call.named("dtype").toOptional<at::ScalarType>() == at::kDouble &&
      !call.named("device").isNone())
    return false;
  const bool differentiable = call.differentiable();
  if ((Scope::current() == nullptr && !module_to) || (differentiable && !converts)) return false;
  const auto device = result_device(call, input->tensor.device());
  if (!device || !asks_for_plain_layout(call)) return false;

  StoragePtr storage;
  {
    const PlainTensors plain;
    Operands operands{input->tensor, 0, /*may_hold_values=*/false};
    auto dtype = call.named("dtype").toOptional<at::ScalarType>().value_or(input->storage->dtype());
    InitOpPtr op;
    if (converts) {
      if (auto source = operands.source(input->tensor)) op = copy_op(std::move(*source));
      // The program has asked for this rounding. Reading the rounded values through a second copy
      // keeps the master weights from undoing it.
      if (op && op->rounds_to(dtype))
        op = copy_op({Recipe(dtype, input->tensor.numel(), std::move(op)), 0});
    } else if (auto found = operands.of(call)) {
      dtype = result_dtype(call, *found);
      op = pointwise_op(call.op, std::move(*found));
    }
    if (!op || !is_recordable(dtype)) return false;
    ShardingSpec spec = Scope::current() != nullptr ? *Scope::current() : input->storage->spec();
    spec.split.reset();
    storage =
        c10::make_intrusive<ManagedStorage>(Recipe(dtype, input->tensor.numel(), std::move(op)),
                                            input->tensor.sizes().vec(), *device, spec);
  }
  // One rank alone may later run the result's recipe, without a collective. The parameters that the
  // recipe reads must therefore take rank 0's random keys now.
  for (const Call::Managed& managed : call.managed) {
    if (ShardedParameter* parameter = managed.storage->parameter())
      agree_on_recipes(std::array{parameter->share()});
  }
  const at::Tensor result =
      differentiable ? Conversion::apply(input->tensor, storage.get()) : storage->make_tensor();
  Scope::watch(result);
  call.finish(result);
  return true;
}

void watch_result(const Call& call) {
  const ShardingSpec* spec = Scope::current();
  if (spec == nullptr || call.op.schema().returns().size() != 1 || !call.result().isTensor())
    return;
  // What is computed from a weight that is being trained is an activation.
  const auto is_owned = [](const Call::Managed& each) {
    return each.storage->parameter() != nullptr && each.storage->parameter()->owner() != nullptr;
  };
  if (std::ranges::any_of(call.managed, is_owned)) return;
  const at::Tensor& result = call.result().toTensor();
  // The result's memory can be taken over only if nothing else refers to the tensor or its storage.
  const bool fresh = result.defined() && result.use_count() == 1 &&
                     result.layout() == at::kStrided && !result.is_nested() &&
                     (result.is_cpu() || result.is_cuda()) && result.has_storage() &&
                     result.storage().use_count() == 1 && ManagedStorage::of(result) == nullptr;
  if (!fresh || result.requires_grad() || !is_recordable(result.scalar_type()) ||
      !result.is_contiguous() || result.numel() == 0 ||
      result.nbytes() != result.storage().nbytes()) {
    return;
  }
  const auto storage = c10::make_intrusive<ManagedStorage>(
      Recipe(result.scalar_type(), result.numel()), result.sizes().vec(), result.device(), *spec);
  storage->take_memory_of(result);
  call.result() = storage->make_tensor();
  Scope::watch(call.result().toTensor());
}

}  // namespace zeroshard
