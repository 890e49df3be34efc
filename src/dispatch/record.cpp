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

/// Whether the page's values can be computed from its recipe alone.
bool is_replayable(const Page* page) {
  if (page == nullptr || page->recipe.cost() >= Recipe::kLongest) return false;
  return page->kind() == Page::Kind::kDeferred ||
         (page->sharded() && !page->shard.defined() && page->owner == nullptr);
}

bool is_plain_scalar(const at::Tensor& tensor) {
  const Page* page = Page::of(tensor);
  return tensor.dim() == 0 && !tensor.is_complex() &&
         (page == nullptr || page->kind() == Page::Kind::kOrdinary);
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

void append_fill(const Call& call, Page& page, const at::Tensor& view) {
  if (call.traits.fill == Fill::kNone) return;
  InitOpPtr step = fill_op(call);
  if (const auto& split = page.home.split; split && page.sharded()) {
    step = slice_op(Recipe(page.dtype(), element_count(split->shape), std::move(step)), *split);
  }
  page.recipe.append(region_of(view), std::move(step));
  if (call.traits.fill == Fill::kEye)
    page.recipe.append(region_of(view.diagonal()), constant_op(1));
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

/// The device that the call names, or else `fallback`, unless it is one that cannot be deferred.
std::optional<at::Device> result_device(const Call& call, at::Device fallback) {
  const auto device = call.named("device").toOptional<at::Device>().value_or(fallback);
  if (device.is_cpu()) return at::Device(at::kCPU);
  if (device.is_cuda()) return resolve_device(device);
  return std::nullopt;
}

/// Gathers the operands of a recorded step, noting the whole values that it has to keep.
struct Operands {
  const at::Tensor& target;  // The step runs on elements laid out like these.
  int64_t target_offset;
  bool may_hold_values;
  int64_t held_bytes = 0;

  std::optional<Source> source(const at::Tensor& tensor) {
    const Page* page = Page::of(tensor);
    if (!target.is_contiguous()) return std::nullopt;
    if (is_replayable(page) && tensor.sizes() == target.sizes() && tensor.is_contiguous()) {
      return Source{page->recipe, tensor.storage_offset() - target_offset};
    }
    const bool has_data = page == nullptr || page->kind() == Page::Kind::kOrdinary;
    if (!may_hold_values || !has_data || tensor.layout() != at::kStrided ||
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

/// Runs the operator on empty tensors, which also raises now any error that replay would raise.
at::ScalarType result_dtype(const Call& call, const std::vector<Operand>& operands) {
  torch::jit::Stack stack;
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto* value = std::get_if<c10::IValue>(&operands[i]);
    stack.push_back(
        value != nullptr ? *value : at::empty({0}, call.arguments()[i].toTensor().scalar_type()));
  }
  call.op.callBoxed(stack);
  return stack.front().toTensor().scalar_type();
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
/// grad mode on, and must not make the parameter whole.
struct Conversion : torch::autograd::Function<Conversion> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            Page* page) {
    context->saved_data["device"] = input.device();
    return page->make_tensor();
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list gradients) {
    return {gradients[0].to(context->saved_data["device"].toDevice()), at::Tensor()};
  }
};

}  // namespace

bool defer_factory(const Call& call, const ShardingSpec& home) {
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
  if (impossible) return false;  // LibTorch has the error message.

  const PlainTensors plain;
  const auto page = c10::make_intrusive<Page>(
      Page::Kind::kDeferred, Recipe(dtype, static_cast<int64_t>(numel)), shape, *device, home);
  const at::Tensor tensor = page->make_tensor();
  append_fill(call, *page, tensor);
  if (page->numel() <= kLargestEager) page->make_ordinary();
  Scope::watch(tensor);
  call.finish(tensor);
  return true;
}

bool record_write(const Call& call) {
  const Kind kind = call.traits.kind;
  if (kind != Kind::kInitializer && kind != Kind::kCopy && kind != Kind::kPointwise) return false;
  const auto written = std::ranges::find_if(
      call.paged, [&](const Call::Paged& paged) { return call.writes(paged.argument); });
  if (written == call.paged.end() || call.differentiable()) return false;
  const at::Tensor& target = written->tensor;
  Page& page = *written->page;
  // A small tensor gets the random values that it would have got had it been deferred.
  const bool small_and_random =
      page.kind() == Page::Kind::kOrdinary && Scope::current() != nullptr && page.undecided &&
      fills_page(target, page) && target.scalar_type() == page.dtype() &&
      (call.traits.fill == Fill::kUniform || call.traits.fill == Fill::kNormal);
  if ((page.kind() == Page::Kind::kOrdinary && !small_and_random) || page.guards > 0 ||
      !region_of(target).regular() || !is_recordable(page.dtype())) {
    return false;
  }
  // Only a write to all of a slice means the same as it would on the unsplit tensor.
  if (page.home.split && (!fills_page(target, page) || call.traits.fill == Fill::kEye))
    return false;
  const c10::IValue& value = call.named("value");
  if (kind == Kind::kInitializer &&
      ((value.isTensor() && !is_plain_scalar(value.toTensor())) ||
       (call.traits.fill == Fill::kEye && target.sizes() != eye_shape(call)))) {
    return false;
  }
  if (page.recipe.cost() >= Recipe::kLongest) {
    if (!page.sharded()) return false;
    settle(std::array{written->page});
  }

  const PlainTensors plain;
  Operands operands{target, target.storage_offset(), page.sharded() && !page.home.split};
  if (small_and_random) {
    Recipe(page.dtype(), page.numel(), fill_op(call)).evaluate(target.view(-1), 0);
  } else if (kind == Kind::kInitializer) {
    append_fill(call, page, target);
  } else if (const InitOpPtr step = write_op(call, operands)) {
    page.recipe.append(region_of(target), step);
  } else {
    return false;
  }
  page.agreed = false;
  target.unsafeGetTensorImpl()->bump_version();
  if (operands.held_bytes > 0) note_held_values(page, operands.held_bytes);
  call.finish(target);
  return true;
}

void watch_result(const Call& call) {
  const ShardingSpec* home = Scope::current();
  if (home == nullptr || call.op.schema().returns().size() != 1 || !call.result().isTensor())
    return;
  const at::Tensor& result = call.result().toTensor();
  const bool fresh = result.defined() && result.use_count() == 1 &&
                     result.layout() == at::kStrided && !result.is_nested() &&
                     (result.is_cpu() || result.is_cuda()) && result.has_storage() &&
                     result.storage().use_count() == 1 && Page::of(result) == nullptr;
  if (!fresh || result.requires_grad() || !is_recordable(result.scalar_type()) ||
      !result.is_contiguous() || result.numel() == 0 ||
      result.nbytes() != result.storage().nbytes()) {
    return;
  }
  const auto page =
      c10::make_intrusive<Page>(Page::Kind::kDeferred, Recipe(result.scalar_type(), result.numel()),
                                result.sizes().vec(), result.device(), *home);
  page->make_ordinary(result);
  call.result() = page->make_tensor();
  Scope::watch(call.result().toTensor());
}

bool derive(const Call& call) {
  const bool converts = call.traits.kind == Kind::kConvert;
  if ((!converts && call.traits.kind != Kind::kPointwise) || call.traits.written != 0) return false;
  const auto model = std::ranges::find_if(
      call.paged, [](const Call::Paged& paged) { return is_replayable(paged.page.get()); });
  if (model == call.paged.end() || model->tensor.numel() <= kLargestEager) return false;
  // Outside a scope a result must have data, except on the way through Module::to.
  const bool module_to = converts && !call.named("dtype").isNone() && model->tensor.is_leaf() &&
                         fills_page(model->tensor, *model->page) &&
                         model->tensor.is_same(at::Tensor(model->page->first_tensor.lock()));
  const bool differentiable = call.differentiable();
  if ((Scope::current() == nullptr && !module_to) || (differentiable && !converts)) return false;
  const auto device = result_device(call, model->tensor.device());
  if (!device || !asks_for_plain_layout(call)) return false;

  PagePtr page;
  {
    const PlainTensors plain;
    Operands operands{model->tensor, 0, /*may_hold_values=*/false};
    auto dtype = call.named("dtype").toOptional<at::ScalarType>().value_or(model->page->dtype());
    InitOpPtr step;
    if (converts) {
      if (auto source = operands.source(model->tensor)) step = copy_op(std::move(*source));
    } else if (auto found = operands.of(call)) {
      dtype = result_dtype(call, *found);
      step = pointwise_op(call.op, std::move(*found));
    }
    if (!step || !is_recordable(dtype)) return false;
    ShardingSpec home = Scope::current() != nullptr ? *Scope::current() : model->page->home;
    home.split.reset();
    page = c10::make_intrusive<Page>(Page::Kind::kDeferred,
                                     Recipe(dtype, model->tensor.numel(), std::move(step)),
                                     model->tensor.sizes().vec(), *device, home);
  }
  // The result may be replayed locally, so the parameters that it reads need rank 0's keys now.
  for (const Call::Paged& paged : call.paged) {
    if (paged.page->sharded()) agree_on(std::array{paged.page});
  }
  const at::Tensor result =
      differentiable ? Conversion::apply(model->tensor, page.get()) : page->make_tensor();
  Scope::watch(result);
  call.finish(result);
  return true;
}

}  // namespace zeroshard
