// The collectives on activations that tensor parallelism needs, with their gradients.

#include "parallel/slices.h"

#include <unordered_set>

#include <ATen/CPUGeneratorImpl.h>
#include <torch/csrc/autograd/custom_function.h>

#include <zeroshard/tensor_parallel.h>

#include "base/fail.h"
#include "base/hash.h"
#include "base/plain_tensors.h"
#include "comm/schedule.h"
#include "device/random_state.h"
#include "dispatch/scope.h"
#include "parameter/full_tensor.h"

namespace zeroshard {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Returns a contiguous copy. The copy is an ordinary tensor even if a scope is open.
at::Tensor plain_copy(const at::Tensor& tensor) {
  const Scope pause(std::nullopt);
  return at::empty(tensor.sizes(), tensor.options()).copy_(tensor);
}

/// Carries a mesh from a custom function's forward to its backward.
struct Ranks : torch::CustomClassHolder {
  explicit Ranks(const Mesh& mesh) : mesh(mesh) {}

  static void keep(AutogradContext& context, const Mesh& mesh) {
    context.saved_data["ranks"] = c10::IValue::make_capsule(c10::make_intrusive<Ranks>(mesh));
  }
  static Mesh kept(AutogradContext& context) {
    return dynamic_cast<Ranks&>(*context.saved_data["ranks"].toCapsule()).mesh;
  }

  Mesh mesh;
};

struct CopyToSlices : torch::autograd::Function<CopyToSlices> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const Mesh& mesh) {
    Ranks::keep(*context, mesh);
    return input.view_as(input);
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    return {sum_slices(gradients[0], Ranks::kept(*context)), at::Tensor()};
  }
};

struct MarkCopied : torch::autograd::Function<MarkCopied> {
  static at::Tensor forward(AutogradContext* /*context*/, const at::Tensor& input) {
    return input.view_as(input);
  }
  static variable_list backward(AutogradContext* /*context*/, const variable_list& gradients) {
    return gradients;
  }
};

/// For a gradient, which needs a node only if a second derivative will follow.
at::Tensor copy_gradient_to_slices(const at::Tensor& gradient, const Mesh& mesh) {
  return at::GradMode::is_enabled() ? CopyToSlices::apply(gradient, mesh) : gradient;
}

struct SumSlices : torch::autograd::Function<SumSlices> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& term, const Mesh& mesh) {
    Ranks::keep(*context, mesh);
    at::Tensor sum = plain_copy(term);
    ProcessGroups& groups = mesh.impl().groups(sum.device());
    const Together in_step;
    groups.tensor.all_reduce(sum, "sum over the tensor-parallel ranks").wait();
    return sum;
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    return {copy_gradient_to_slices(gradients[0], Ranks::kept(*context)), at::Tensor()};
  }
};

struct JoinSlices : torch::autograd::Function<JoinSlices> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& own, const Split& split,
                            const Mesh& mesh) {
    Ranks::keep(*context, mesh);
    context->saved_data["begin"] = split.span().begin;
    context->saved_data["end"] = split.span().end;
    return join(split, mesh.impl().groups(own.device()).tensor, plain_copy(own), "activations");
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor whole = copy_gradient_to_slices(gradients[0], Ranks::kept(*context));
    return {
        whole.slice(-1, context->saved_data["begin"].toInt(), context->saved_data["end"].toInt()),
        at::Tensor(), at::Tensor()};
  }
};

using torch::autograd::Node;

template <typename Function>
bool is_node_of(const Node* node) {
  return dynamic_cast<const torch::autograd::CppNode<Function>*>(node) != nullptr;
}

bool is_copy(const Node* node) {
  return is_node_of<CopyToSlices>(node) || is_node_of<MarkCopied>(node);
}

/// The nodes from which `node` takes its inputs. There are none for a node whose result is the same
/// on all ranks again, or may be, because the node stands for a whole recomputed block.
std::vector<const Node*> inputs_of(const Node* node) {
  std::vector<const Node*> inputs;
  if (is_node_of<SumSlices>(node) || is_node_of<JoinSlices>(node) ||
      node->name().ends_with("::Recompute>"))
    return inputs;
  for (const auto& edge : node->next_edges()) {
    if (edge.function && std::ranges::count(inputs, edge.function.get()) == 0)
      inputs.push_back(edge.function.get());
  }
  return inputs;
}

}  // namespace

bool is_copied_to_slices(const at::Tensor& tensor) {
  if (!tensor.requires_grad() || tensor.is_leaf()) return false;
  std::vector<const Node*> waiting{tensor.grad_fn().get()};
  std::unordered_set<const Node*> seen;
  bool has_copy = false;
  bool has_other = false;
  while (!waiting.empty()) {
    const Node* node = waiting.back();
    waiting.pop_back();
    if (!seen.insert(node).second) continue;
    if (is_copy(node)) {
      has_copy = true;
      continue;
    }
    const std::vector<const Node*> inputs = inputs_of(node);
    has_other = has_other || inputs.empty();
    waiting.insert(waiting.end(), inputs.begin(), inputs.end());
  }
  if (has_copy && has_other) {
    fail(
        "this input of a parallel layer mixes a result of zs::copy_to_slices with other tensors, "
        "so "
        "a part of its gradient would be summed twice. Call copy_to_slices after mixing them, or "
        "bring slices together with sum_slices or join_slices first.");
  }
  return has_copy;
}

at::Tensor mark_copied_to_slices(const at::Tensor& tensor) { return MarkCopied::apply(tensor); }

at::Tensor copy_to_slices(const at::Tensor& input, const Mesh& mesh) {
  if (mesh.tensor_size() == 1 || !input.requires_grad() || !at::GradMode::is_enabled() ||
      is_copied_to_slices(input)) {
    return input;
  }
  return CopyToSlices::apply(input, mesh);
}

at::Tensor sum_slices(const at::Tensor& term, const Mesh& mesh) {
  return mesh.tensor_size() == 1 ? term : SumSlices::apply(term, mesh);
}

at::Tensor join_slices(const at::Tensor& slice, int64_t size, const Mesh& mesh) {
  const int64_t own = slice.size(-1);
  Split split{slice.sizes().vec(), slice.dim() - 1, 1, mesh.tensor_size(), mesh.tensor_rank()};
  split.shape.back() = size;
  if (own != split.span().size()) {
    fail("zs::join_slices was given a slice of ", own, " entries, but this rank's slice of ", size,
         " has ", split.span().size(), ". Give the size that the last dimension has when unsplit.");
  }
  return mesh.tensor_size() == 1 ? slice : JoinSlices::apply(slice, split, mesh);
}

struct SliceRandomness::Impl {
  RandomState shared;
};

// The slice's seed is drawn from the generator that the tensor-parallel ranks share. Checkpoints
// and `recompute` therefore need to save only that one generator's state.
SliceRandomness::SliceRandomness(const Mesh& mesh) {
  if (mesh.tensor_size() == 1) return;
  const PlainTensors plain;
  const auto draw = at::empty({}, at::kLong).random_().item<int64_t>();
  impl_ = std::make_unique<Impl>(Impl{RandomState(device())});
  for (const at::Device where : {at::Device(at::kCPU), device()}) {
    at::Generator generator = at::globalContext().defaultGenerator(where);
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(hash_bytes(text(mesh.tensor_rank()), draw));
  }
}

SliceRandomness::~SliceRandomness() {
  // If the device has failed, its next use says so.
  if (impl_) std::ignore = failure_of([&] { impl_->shared.restore(); });
}

}  // namespace zeroshard
