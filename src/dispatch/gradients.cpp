#include "dispatch/gradients.h"

#include <map>

#include <ATen/ATen.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "base/plain_tensors.h"

namespace zeroshard {
namespace {

bool is_foreach(const Call& call) {
  return call.op.schema().name().find("_foreach_") != std::string::npos &&
         call.arguments().front().isList();
}

/// The operator's name, without the prefix that its `_foreach_` form has.
std::string_view short_name(const Call& call) {
  const std::string_view name = call.op.schema().name();
  return name.substr(
      std::strlen(name.starts_with("aten::_foreach_") ? "aten::_foreach_" : "aten::"));
}

/// What stands in an argument for the one tensor that a `_foreach_` call has.
c10::IValue single(const c10::IValue& value) {
  return value.isList() && value.toListRef().size() == 1 ? value.toListRef().front() : value;
}

/// Runs a `_foreach_` operator once for each place in its lists, so that the gradients are never
/// all whole. Returns false if the call has no such lists.
bool run_one_by_one(const Call& call) {
  const size_t count = is_foreach(call) ? call.arguments().front().toListRef().size() : 0;
  if (count < 2) return false;
  c10::List<at::Tensor> results;
  for (size_t i = 0; i < count; ++i) {
    torch::jit::Stack stack(call.arguments().begin(), call.arguments().end());
    for (c10::IValue& value : stack) {
      if (!value.isList() || value.toListRef().size() != count) continue;
      c10::impl::GenericList one(value.toList().elementType());
      one.push_back(value.toListRef()[i]);
      value = one;
    }
    call.op.callBoxed(stack);
    if (!stack.empty()) results.append(stack.back().toTensorList());
  }
  call.finish(results);
  if (call.op.schema().returns().empty()) call.stack().pop_back();
  return true;
}

/// Ends a call whose only result, if it has any, is `result`.
void finish_with(const Call& call, const at::Tensor& result) {
  is_foreach(call) ? call.finish(c10::List<at::Tensor>{result}) : call.finish(result);
  if (call.op.schema().returns().empty()) call.stack().pop_back();
}

/// The order, if the call takes a norm over all elements.
std::optional<double> order_of_norm(const Call& call, const at::Tensor& marker) {
  const std::string_view name = short_name(call);
  const c10::IValue& order = call.named("p").isNone() ? call.named("ord") : call.named("p");
  const bool is_norm =
      name == "norm" || name == "linalg_vector_norm" || (name == "linalg_norm" && order.isNone());
  if (!is_norm || call.traits.written != 0 || call.named("keepdim") == true) return std::nullopt;
  const c10::IValue& dims = call.named("dim");
  const auto count = dims.isNone() ? 0 : std::ssize(dims.toListRef());
  const double value = order.isNone() ? 2 : order.toScalar().toDouble();
  return (count == 0 || count == marker.dim()) && value > 0 ? std::optional(value) : std::nullopt;
}

/// The factor, if the call multiplies or divides its first argument by one number.
at::Tensor factor_of(const Call& call) {
  const bool divides = short_name(call) == "div_";
  if ((short_name(call) != "mul_" && !divides) || call.arguments().size() != 2) return {};
  const PlainTensors plain;
  const c10::IValue other = single(call.arguments()[1]);
  const at::Tensor number =
      other.isTensor() ? other.toTensor() : at::scalar_tensor(other.toScalar(), at::kDouble);
  if (number.numel() != 1 || number.is_complex()) return {};
  return divides ? number.to(at::kDouble).reciprocal() : number;
}

bool changes_elements_by_numbers(const Call& call) {
  const auto is_number = [](const c10::IValue& value) {
    return !single(value).isTensor() || single(value).toTensor().dim() == 0;
  };
  const bool is_pointwise =
      call.op.hasTag(at::Tag::pointwise) || call.op.schema().name().starts_with("aten::_foreach_");
  return is_pointwise && call.traits.written == 1 &&
         std::ranges::all_of(call.arguments().subspan(1), is_number);
}

/// For a call whose first argument is a whole gradient. Returns false if it needs all the values.
bool run_on_shards(const Call& call, const at::Tensor& marker, GradientView& gradient) {
  if (short_name(call) == "zero_") {
    gradient.zero();
    finish_with(call, marker);
    return true;
  }
  gradient.require_values(call.op.schema().name());
  if (const auto order = order_of_norm(call, marker)) {
    finish_with(call, gradient.norm(*order, call.named("dtype").toOptional<at::ScalarType>()));
  } else if (const at::Tensor factor = factor_of(call); factor.defined()) {
    gradient.scale(factor);
    finish_with(call, marker);
  } else if (changes_elements_by_numbers(call)) {
    gradient.change_elements([&](const at::Tensor& own) {
      call.arguments().front() = is_foreach(call) ? c10::IValue(c10::List<at::Tensor>{own}) : own;
      call.run();
    });
    if (!call.op.schema().returns().empty()) call.result() = marker;
  } else {
    return false;
  }
  return true;
}

}  // namespace

void run_on_gradients(const Call& call, void (*run_with_data)(const Call&)) {
  const Call::Managed& first = call.managed.front();
  // Autograd adds to a marker in a backward pass that is not for the parameter's engine. The
  // engine's hook runs next, and decides whether that is an error.
  if (short_name(call) == "add_" && dynamic_cast<torch::autograd::AccumulateGrad*>(
                                        torch::autograd::get_current_node().get()) != nullptr)
    return call.finish(first.tensor);
  if (run_one_by_one(call)) return;
  if (call.managed.size() == 1 && first.argument == 0 &&
      first.storage->is_filled_by(first.tensor) &&
      run_on_shards(call, first.tensor, *first.storage->gradient()))
    return;

  std::map<GradientView*, ManagedStorage::Shown> shown;
  std::vector<GradientView*> written;
  for (const auto& [tensor, storage, argument] : call.managed) {
    GradientView* gradient = storage->gradient();
    if (gradient == nullptr) continue;
    gradient->require_values(call.op.schema().name());
    shown.try_emplace(gradient, *storage);
    if (call.writes(argument)) written.push_back(gradient);
  }
  run_with_data(call);
  for (GradientView* gradient : written) gradient->assign(shown.at(gradient).values());
}

}  // namespace zeroshard
