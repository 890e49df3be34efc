#include "parallel/expert_product.h"

#include <torch/csrc/autograd/custom_function.h>

#include "base/plain_tensors.h"
#include "device/upload.h"
#include "kernels/encoding.h"
#include "model/direct_access.h"
#include "parallel/all_to_all.h"
#include "parameter/materialize.h"
#include "parameter/owner.h"
#include "parameter/unshard.h"

namespace zeroshard {
namespace {

/// The parameter that `stack` is, if the rank can get these experts from their holders alone.
ShardedParameter* with_own_experts(const at::Tensor& stack, const ExpertRows& rows) {
  ShardedParameter* parameter = ShardedParameter::of(stack);
  const bool fits = parameter != nullptr && parameter->has_own_experts() &&
                    stack.sizes() == parameter->shape() && stack.is_contiguous() &&
                    std::ssize(rows.counts) * parameter->spec().expert_size == stack.size(0);
  return fits ? parameter : nullptr;
}

/// Collective. Returns the elements of this rank's experts, as a vector.
at::Tensor gather_own_experts(ShardedParameter& stack) {
  const Stopwatch::Section timed(stack.owner() != nullptr ? &stack.owner()->stopwatch() : nullptr,
                                 &Stopwatch::gathering);
  materialize(std::array{stack.share()});
  Group& holders = stack.expert_groups().holders;
  const std::string label = "gather the experts of " + stack.label();
  const InStep in_step(holders, label);
  const PlainTensors plain;
  const LocalVector& kept = stack.store().padded();
  at::Tensor own = kept.is_on_disk() ? upload(kept.load(), stack.device())
                                     : kept.tensor().to(stack.device(), /*non_blocking=*/true);
  BufferPool& pool = *stack.groups().pool;
  if (holders.size() > 1) {
    at::Tensor all = pool.take(own.numel() * holders.size(), own.scalar_type());
    holders.all_gather(all, own, label).wait();
    own = std::move(all);
  }
  if (!stack.spec().encoding) return own;
  at::Tensor decoded = pool.take(stack.numel() / stack.spec().expert_size, stack.dtype());
  decode(*stack.spec().encoding, own, decoded);
  return decoded;
}

/// The matrices of the rank's experts, which are in memory for as long as this object lives.
class FetchedExperts {
 public:
  FetchedExperts(const at::Tensor& stack, const ExpertRows& rows) {
    const int64_t count = std::ssize(rows.counts);
    prepare_access(stack);
    ShardedParameter* parameter = ShardedParameter::of(stack);
    // A guard may have written to the whole stack, and not yet to the shards.
    if (with_own_experts(stack, rows) != nullptr && !parameter->guards().any()) {
      const at::Tensor own = gather_own_experts(*parameter);
      const PlainTensors plain;
      matrices_ = own.view({count, stack.size(1), stack.size(2)});
      return;
    }
    if (parameter != nullptr)
      whole_.emplace(UnshardGuard::for_operation(std::array{parameter->share()}));
    const PlainTensors plain;
    matrices_ = stack.narrow(0, rows.first_expert, count);
    if (matrices_.stride(1) != 1 && matrices_.stride(2) != 1) matrices_ = matrices_.contiguous();
  }

  /// Multiplies each expert's rows by its matrix, which is [out, in] unless `transposed`.
  at::Tensor multiply(const at::Tensor& input, bool transposed, const ExpertRows& rows) const {
    const PlainTensors plain;
    const at::Tensor factors = transposed ? matrices_ : matrices_.transpose(1, 2);
    at::Tensor output = at::empty({input.size(0), factors.size(2)}, input.options());
    for (int64_t expert = 0, row = 0; const int64_t count : rows.counts) {
      if (count > 0) {
        at::Tensor part = output.narrow(0, row, count);
        at::mm_out(part, input.narrow(0, row, count), factors[expert]);
      }
      row += count;
      ++expert;
    }
    return output;
  }

 private:
  std::optional<UnshardGuard> whole_;
  at::Tensor matrices_;
};

/// Each expert's matrix is the product of its rows of `left`, transposed, and its rows of `right`.
at::Tensor gradient_of_stack(const at::Tensor& stack, const at::Tensor& left,
                             const at::Tensor& right, const ExpertRows& rows) {
  const ShardedParameter* divided = with_own_experts(stack, rows);
  const PlainTensors plain;
  const int64_t experts = std::ssize(rows.counts);
  const Shape shape{divided != nullptr ? experts : stack.size(0), stack.size(1), stack.size(2)};
  at::Tensor gradient =
      divided != nullptr
          ? divided->groups().pool->take(element_count(shape), left.scalar_type()).view(shape)
          : at::empty(shape, left.options());
  if (shape[0] > experts) gradient.zero_();
  int64_t row = 0;
  for (int64_t expert = divided != nullptr ? 0 : rows.first_expert;
       const int64_t count : rows.counts) {
    at::Tensor part = gradient[expert++];
    count == 0 ? part.zero_()
               : at::mm_out(part, left.narrow(0, row, count).t(), right.narrow(0, row, count));
    row += count;
  }
  if (divided == nullptr) return gradient;
  const at::Tensor indices =
      at::arange(rows.first_expert, rows.first_expert + experts, left.options().dtype(at::kLong));
  return at::_sparse_coo_tensor_unsafe(indices.unsqueeze(0), gradient, stack.sizes(),
                                       left.options().layout(at::kSparse));
}

struct ExpertProduct : torch::autograd::Function<ExpertProduct> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& stack, bool transposed, const ExpertRows& rows) {
    context->save_for_backward({stack.requires_grad() ? input : at::Tensor(), stack});
    context->saved_data["transposed"] = transposed;
    context->saved_data["first_expert"] = rows.first_expert;
    context->saved_data["counts"] = rows.counts;
    return FetchedExperts(stack, rows).multiply(input, transposed, rows);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    if (at::GradMode::is_enabled())
      fail("zeroshard's experts have no second derivative. Call backward without create_graph.");
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const at::Tensor &input = saved[0], &stack = saved[1];
    const at::Tensor gradient = gradients[0].contiguous();
    const bool transposed = context->saved_data["transposed"].toBool();
    const ExpertRows rows{context->saved_data["first_expert"].toInt(),
                          context->saved_data["counts"].toIntVector()};
    torch::autograd::variable_list results(4);
    if (context->needs_input_grad(0))
      results[0] = FetchedExperts(stack, rows).multiply(gradient, !transposed, rows);
    if (context->needs_input_grad(1)) {
      results[1] = transposed ? gradient_of_stack(stack, input, gradient, rows)
                              : gradient_of_stack(stack, gradient, input, rows);
    }
    return results;
  }
};

}  // namespace

at::Tensor expert_product(const at::Tensor& input, const at::Tensor& stack, bool transposed,
                          const ExpertRows& rows) {
  return ExpertProduct::apply(input.to(stack.scalar_type()), stack, transposed, rows);
}

}  // namespace zeroshard
