#include "dispatch/adapted.h"

#include <ATen/ATen.h>
#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/graph_task.h>

#include "base/fail.h"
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

/// Notes for each adapter among the arguments whether the call can give it a gradient.
void note_reads(const Call& call) {
  const bool records = at::GradMode::is_enabled();
  for (const Call::Managed& each : call.managed) {
    const Adapter* adapter = each.storage->adapter();
    if (adapter == nullptr) continue;
    if (adapter->applies_to(each.tensor)) {
      adapter->has_been_recorded |= records;
      // Only the backward of a custom Function reads the weight itself there.
      adapter->bypassed_in_product |= !records && torch::autograd::get_current_graph_task_id() >= 0;
    } else if (records) {
      adapter->bypassed_at = at::sequence_number::peek();
      adapter->bypassed_in_product |= as_product(call).has_value() || call.differentiable();
    }
  }
}

/// Returns `sum + scale * left @ right`, and may overwrite `sum`, which nothing else may use.
/// Working in place avoids two temporaries of the sum's size. On the CPU, malloc seldom reuses the
/// holes that those leave between the saved activations, which doubles the activations' memory.
at::Tensor add_product(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                       double scale) {
  const bool has_one_dtype = sum.dtype() == left.dtype() && sum.dtype() == right.dtype();
  if (!has_one_dtype || !sum.is_contiguous() || sum.numel() == 0 ||
      sum.numel() != left.numel() / right.size(0) * right.size(1))
    return at::add(sum, at::matmul(left, right), scale).to(sum.scalar_type());
  // Autograd would copy the gradient of an ordinary view that is written in place.
  at::Tensor rows = at::_unsafe_view(sum, {-1, right.size(1)});
  rows.addmm_(left.reshape({-1, right.size(0)}), right, 1, scale);
  return at::_unsafe_view(rows, sum.sizes());
}

/// The usual case: the input times the whole weight. The input goes through the adapter's two small
/// matrices, so no matrix of the weight's size is ever made, in forward or in backward.
bool run_low_rank(const Call& call) {
  const auto product = as_product(call);
  if (!product) return false;
  const at::Tensor input = call.arguments()[product->input].toTensor();
  const at::Tensor weight = call.arguments()[product->weight].toTensor();
  const Adapter* adapter = adapter_of(weight);
  if (adapter == nullptr || adapter->experts > 0 || weight.dim() != 2 ||
      weight.storage_offset() != 0)
    return false;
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
  call.result() = is_as_stored == adapter->transposed
                      ? add_product(frozen, at::linear(x, a), b.t(), adapter->scale)
                      : add_product(frozen, at::matmul(x, b), a, adapter->scale);
  return true;
}

}  // namespace

at::Tensor with_adapter(const at::Tensor& tensor) {
  const Adapter* adapter = adapter_of(tensor);
  if (adapter == nullptr) return tensor;
  if (adapter->dropout > 0 && at::GradMode::is_enabled() && adapter->is_training()) {
    fail(
        "the adapter of ", ShardedParameter::of(tensor)->label(),
        " has dropout, which needs the weight to go straight into linear, mm, matmul or addmm. Set "
        "the dropout to 0, or leave that layer out. To only look at the weight, turn grad mode "
        "off.");
  }
  adapter->has_been_recorded |= at::GradMode::is_enabled();
  const Scope pause(std::nullopt);
  const auto [a, b] = adapter->experts > 0 ? adapter->stacked() : adapter->use(*adapter);
  const at::Tensor change = adapter->transposed ? at::matmul(a.mT(), b.mT()) : at::matmul(b, a);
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
  note_reads(call);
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
