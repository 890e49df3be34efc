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

/// Collective. Returns the elements of this rank's experts as they are kept, in a vector.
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
  if (holders.size() == 1) return own;
  at::Tensor all = stack.groups().pool->take(own.numel() * holders.size(), own.scalar_type());
  holders.all_gather(all, own, label).wait();
  return all;
}

/// The matrices of the rank's experts, which are in memory for as long as this object lives. If
/// they are encoded, only those in use are decoded, one at a time.
class FetchedExperts {
 public:
  FetchedExperts(const at::Tensor& stack, const ExpertRows& rows)
      : shape_{stack.size(1), stack.size(2)}, dtype_(stack.scalar_type()) {
    const int64_t count = std::ssize(rows.counts);
    prepare_access(stack);
    ShardedParameter* parameter = ShardedParameter::of(stack);
    // A guard may have written to the whole stack, and not yet to the shards.
    const bool is_whole = parameter != nullptr && !parameter->guards().any() &&
                          stack.sizes() == parameter->shape() && stack.is_contiguous();
    if (is_whole) encoding_ = parameter->spec().encoding;
    if (is_whole && with_own_experts(stack, rows) != nullptr) {
      values_ = gather_own_experts(*parameter);
      const PlainTensors plain;
      if (!encoding_) values_ = values_.view({count, shape_[0], shape_[1]});
    } else if (encoding_) {
      values_ = gather_codes(parameter->share());
      first_ = rows.first_expert;
    } else {
      if (parameter != nullptr)
        whole_.emplace(UnshardGuard::for_operation(std::array{parameter->share()}));
      const PlainTensors plain;
      values_ = stack.narrow(0, rows.first_expert, count);
      if (values_.stride(1) != 1 && values_.stride(2) != 1) values_ = values_.contiguous();
    }
  }

  /// Multiplies each expert's rows by its matrix, which is [out, in] unless `transposed`.
  at::Tensor multiply(const at::Tensor& input, bool transposed, const ExpertRows& rows) const {
    const PlainTensors plain;
    at::Tensor output = at::empty({input.size(0), shape_[transposed ? 1 : 0]}, input.options());
    for (int64_t expert = 0, row = 0; const int64_t count : rows.counts) {
      if (count > 0) {
        at::Tensor part = output.narrow(0, row, count);
        const at::Tensor factor = matrix(expert);
        at::mm_out(part, input.narrow(0, row, count), transposed ? factor : factor.t());
      }
      row += count;
      ++expert;
    }
    return output;
  }

 private:
  at::Tensor matrix(int64_t expert) const {
    if (!encoding_) return values_[expert];
    const int64_t size = element_count(shape_);
    const int64_t begin = (first_ + expert) * size;
    const int64_t skipped = begin % encoding_->unit();
    const at::Tensor decoded = scratch_vector(skipped + size, dtype_, values_.device());
    decode(*encoding_, values_.slice(0, encoding_->bytes_for(begin - skipped)), decoded);
    return decoded.narrow(0, skipped, size).view(shape_);
  }

  Shape shape_;  // Of one matrix.
  at::ScalarType dtype_;
  std::optional<UnshardGuard> whole_;
  std::optional<Encoding> encoding_;
  at::Tensor values_;  // The matrices, or bytes of which the rank's experts begin with `first_`.
  int64_t first_ = 0;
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
