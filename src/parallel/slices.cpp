// The collectives on activations that tensor parallelism needs, with their gradients.

#include <ATen/CPUGeneratorImpl.h>
#include <torch/csrc/autograd/custom_function.h>

#include <zeroshard/tensor_parallel.h>

#include "base/fail.h"
#include "base/hash.h"
#include "base/plain_tensors.h"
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

struct SumSlices : torch::autograd::Function<SumSlices> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& term, const Mesh& mesh) {
    Ranks::keep(*context, mesh);
    at::Tensor sum = plain_copy(term);
    ProcessGroups& groups = mesh.impl().groups(sum.device());
    groups.tensor.all_reduce(sum, "sum over the tensor-parallel ranks").wait();
    return sum;
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    return {copy_to_slices(gradients[0], Ranks::kept(*context)), at::Tensor()};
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
    const at::Tensor whole = copy_to_slices(gradients[0], Ranks::kept(*context));
    return {
        whole.slice(-1, context->saved_data["begin"].toInt(), context->saved_data["end"].toInt()),
        at::Tensor(), at::Tensor()};
  }
};

}  // namespace

at::Tensor copy_to_slices(const at::Tensor& input, const Mesh& mesh) {
  if (mesh.tensor_size() == 1 || !input.requires_grad() || !at::GradMode::is_enabled() ||
      dynamic_cast<torch::autograd::CppNode<CopyToSlices>*>(input.grad_fn().get()) != nullptr) {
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
  if (impl_) impl_->shared.restore();
}

}  // namespace zeroshard
