#include "dispatch/adapted.h"

#include <ATen/ATen.h>

#include "dispatch/scope.h"

namespace zeroshard {
namespace {

const Adapter* adapter_of(const at::Tensor& tensor) {
  const ManagedStorage* storage = ManagedStorage::of(tensor);
  const Adapter* adapter = storage != nullptr ? storage->adapter() : nullptr;
  return adapter != nullptr && adapter->applies_to(tensor) ? adapter : nullptr;
}

/// Where a matrix product has its input and its weight.
struct Product {
  size_t input;
  size_t weight;
  bool transposes;  // Whether the operator multiplies by the transpose of `weight`.
};

std::optional<Product> as_product(const Call& call) {
  const std::string& name = call.op.schema().name();
  if (!call.op.schema().overload_name().empty()) return std::nullopt;
  if (name == "aten::linear") return Product{0, 1, true};
  if (name == "aten::matmul" || name == "aten::mm") return Product{0, 1, false};
  if (name == "aten::addmm" && call.named("alpha").toScalar().equal(1)) return Product{1, 2, false};
  return std::nullopt;
}

/// The usual case: the input times the whole weight. The input goes through the adapter's two small
/// matrices, so no matrix of the weight's size is ever made, in forward or in backward.
bool run_low_rank(const Call& call) {
  const auto product = as_product(call);
  if (!product) return false;
  const at::Tensor input = call.arguments()[product->input].toTensor();
  const at::Tensor weight = call.arguments()[product->weight].toTensor();
  const Adapter* adapter = adapter_of(weight);
  if (adapter == nullptr || weight.dim() != 2 || weight.storage_offset() != 0) return false;
  const at::Tensor matrix = product->transposes ? weight.t() : weight;
  const Shape& shape = ShardedParameter::of(weight)->shape();
  const bool is_as_stored = matrix.sizes() == shape && matrix.is_contiguous();
  if (!is_as_stored && !(matrix.t().sizes() == shape && matrix.t().is_contiguous())) return false;

  call.arguments()[product->weight] = weight.detach();
  call.op.callBoxed(&call.stack());
  const at::Tensor frozen = call.result().toTensor();
  const auto [a, b] = adapter->use(*adapter);
  at::Tensor x = input.to(a.scalar_type());
  if (adapter->dropout > 0) x = at::dropout(x, adapter->dropout, adapter->is_training());
  const at::Tensor change = is_as_stored == adapter->transposed ? at::linear(at::linear(x, a), b)
                                                                : at::matmul(at::matmul(x, b), a);
  call.result() = at::add(frozen, change, adapter->scale).to(frozen.scalar_type());
  return true;
}

}  // namespace

at::Tensor with_adapter(const at::Tensor& tensor) {
  const Adapter* adapter = adapter_of(tensor);
  if (adapter == nullptr) return tensor;
  const Scope pause(std::nullopt);
  const auto [a, b] = adapter->use(*adapter);
  const at::Tensor change = adapter->transposed ? at::mm(a.t(), b.t()) : at::mm(b, a);
  return at::add(ManagedStorage::of(tensor)->make_tensor(), change, adapter->scale)
      .to(tensor.scalar_type())
      .contiguous()
      .as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

bool run_with_adapters(const Call& call) {
  const auto is_adapted = [&](const Call::Managed& each) {
    return each.storage->adapter() != nullptr && adapter_of(each.tensor) != nullptr &&
           !call.writes(each.argument);
  };
  if (std::ranges::none_of(call.managed, is_adapted)) return false;
  const Scope pause(std::nullopt);
  if (run_low_rank(call)) return true;
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    c10::IValue& value = call.arguments()[i];
    if (call.writes(i)) continue;
    if (value.isTensor()) value = with_adapter(value.toTensor());
    if (!value.isList()) continue;
    const c10::List<c10::IValue> items = value.toList().copy();
    for (size_t item = 0; item < items.size(); ++item) {
      if (items.get(item).isTensor()) items.set(item, with_adapter(items.get(item).toTensor()));
    }
    value = items;
  }
  call.op.callBoxed(&call.stack());
  return true;
}

}  // namespace zeroshard
