// Every token's loss has the same weight in the sum. So the gradients can be computed in forward,
// while a tile's logits are at hand, and backward only multiplies them by one number.

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <zeroshard/long_sequences.h>

#include "base/plain_tensors.h"
#include "dispatch/adapted.h"
#include "dispatch/hold_data.h"
#include "kernels/logits.h"
#include "parallel/targets.h"

namespace zeroshard {
namespace {

using torch::autograd::variable_list;

/// Returns the sum of the rows' losses. If `differentiates`, it replaces the logits with their
/// gradient, which still lacks the factor `options.scale`.
at::Tensor consume_logits(const at::Tensor& logits, const at::Tensor& targets,
                          const LogitOptions& options, bool differentiates) {
  const bool is_capped = options.soft_cap > 0;
  if (is_capped) logits.mul_(options.scale / options.soft_cap).tanh_();
  if (!is_capped && options.scale != 1) logits.mul_(options.scale);
  const at::Tensor shown = is_capped ? logits * options.soft_cap : logits;
  const at::Tensor total = row_log_sum_exp(shown);
  const at::Tensor skipped = (targets == kSkipped).unsqueeze(1);
  const at::Tensor columns = targets.clamp_min(0).unsqueeze(1);
  at::Tensor loss = (total - shown.gather(1, columns)).masked_fill_(skipped, 0).sum();
  if (!differentiates) return loss;
  const at::Tensor counted = skipped.logical_not().to(total.scalar_type());
  const at::Tensor gradient = logit_gradient(shown, {total, counted, columns, -counted});
  logits.copy_(is_capped ? at::tanh_backward(gradient, logits) : gradient);
  return loss;
}

/// Adds `left` x `right` to `sum`, or with `is_first` overwrites it.
void add_tile_product(at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                      bool is_first) {
  if (sum.dtype() == left.dtype()) return void(sum.addmm_(left, right, is_first ? 0 : 1));
  // No loss scale can shrink this product, so it needs room of its own to stay within fp16.
  constexpr double kRoom = 64;
  (is_first ? sum.zero_() : sum).add_(at::mm(left, right / kRoom), kRoom);
}

at::Tensor buffer_like(const at::Tensor& weight, at::ScalarType dtype) {
  const ShardedParameter* parameter = ShardedParameter::of(weight);
  const bool repeats = parameter != nullptr && parameter->owner() != nullptr;
  return (repeats ? parameter->groups().pool->take(weight.numel(), dtype)
                  : allocate(weight.numel(), dtype, weight.device()))
      .resize_(weight.sizes());
}

struct TiledLoss : torch::autograd::Function<TiledLoss> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& hidden,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const at::Tensor& targets, const LogitOptions& options, bool trains) {
    // This shows UnshardGuard that grad mode is off for a Function, and not for an evaluation.
    const c10::AutoFwGradMode in_function(!trains);
    const auto held = hold_data({hidden, weight, bias.value_or(at::Tensor())});
    const PlainTensors plain;
    const at::Tensor head = weight.to(hidden.scalar_type());
    const auto offsets = bias ? std::optional(bias->to(hidden.scalar_type())) : std::nullopt;
    const auto wide = hidden.options().dtype(at::promote_types(hidden.scalar_type(), at::kFloat));
    at::Tensor to_hidden;
    at::Tensor to_weight;
    at::Tensor to_bias;
    if (trains && hidden.requires_grad()) to_hidden = at::empty(hidden.sizes(), hidden.options());
    if (trains && weight.requires_grad())
      to_weight = buffer_like(weight, wide.dtype().toScalarType());
    if (trains && bias && bias->requires_grad()) to_bias = at::zeros(bias->sizes(), wide);

    // A tile's logits take as much memory as the head. On a CPU, their passes run within the cache.
    const int64_t tile_rows = std::min(hidden.size(0), std::max<int64_t>(hidden.size(1), 16));
    const int64_t pass_rows = hidden.is_cpu() ? ceil_div(1 << 16, head.size(0)) : tile_rows;
    const at::Tensor room = at::empty({tile_rows, head.size(0)}, hidden.options());
    at::Tensor loss = at::zeros({}, wide.dtype(at::kDouble));
    for (int64_t first = 0; first < hidden.size(0); first += tile_rows) {
      const Range tile{first, std::min(hidden.size(0), first + tile_rows)};
      const at::Tensor rows = slice(hidden, tile);
      at::Tensor logits = slice(room, {0, tile.size()});
      offsets ? at::addmm_out(logits, *offsets, rows, head.t())
              : at::mm_out(logits, rows, head.t());
      for (int64_t row = 0; row < tile.size(); row += pass_rows) {
        loss +=
            consume_logits(logits.slice(0, row, row + pass_rows),
                           slice(targets, tile).slice(0, row, row + pass_rows), options, trains);
      }
      if (to_hidden.defined()) {
        at::Tensor place = slice(to_hidden, tile);
        at::mm_out(place, logits, head);
      }
      if (to_weight.defined()) add_tile_product(to_weight, logits.t(), rows, first == 0);
      if (to_bias.defined()) to_bias += logits.sum(0, false, to_bias.scalar_type());
    }
    if (to_weight.defined() && hidden.size(0) == 0) to_weight.zero_();
    // Saving the targets lets autograd refuse a second backward pass, as it does for any operator.
    context->save_for_backward({targets});
    context->saved_data["gradients"] = variable_list{to_hidden, to_weight, to_bias};
    context->saved_data["scale"] = options.scale;
    return loss.to(wide);
  }

  static variable_list backward(torch::autograd::AutogradContext* context,
                                const variable_list& gradients) {
    if (at::GradMode::is_enabled()) {
      fail(
          "a tiled loss has no second derivative. For create_graph, remove "
          "\"zeroshard.tiled_loss\" "
          "and \"sequence_parallel_size\" from the config.");
    }
    context->get_saved_variables();
    const PlainTensors plain;
    variable_list found = context->saved_data["gradients"].toTensorVector();
    const bool runs_again = torch::autograd::get_current_graph_task_keep_graph();
    if (!runs_again) context->saved_data.erase("gradients");
    // A factor with no dimension would be rounded to the dtype of the gradient.
    const at::Tensor factor = (gradients[0] * context->saved_data["scale"].toDouble()).view({1});
    for (at::Tensor& gradient : found) {
      if (gradient.defined()) gradient = (runs_again ? gradient.clone() : gradient).mul_(factor);
    }
    found.resize(6);
    return found;
  }
};

}  // namespace

at::Tensor tiled_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight,
                               const at::Tensor& targets, const LogitOptions& options) {
  const ShardedParameter* parameter = ShardedParameter::of(weight);
  if (weight.dim() != 2 || weight.numel() == 0 || weight.size(1) != hidden.size(-1) ||
      (parameter != nullptr && parameter->spec().split)) {
    fail("zs::tiled_cross_entropy needs a weight of shape [vocabulary, ", hidden.size(-1),
         "] that is not split, but got ", weight.sizes(), ".");
  }
  const Scope pause(std::nullopt);
  const at::DeviceType type = hidden.device().type();
  const bool is_cast =
      at::autocast::is_autocast_enabled(type) && weight.scalar_type() != at::kDouble;
  const at::Tensor rows =
      hidden.reshape({-1, weight.size(1)})
          .to(is_cast ? at::autocast::get_autocast_dtype(type) : weight.scalar_type());
  const at::Tensor head = with_adapter(weight);
  const bool trains =
      at::GradMode::is_enabled() && (rows.requires_grad() || head.requires_grad() ||
                                     (options.bias && options.bias->requires_grad()));
  return TiledLoss::apply(rows, head, options.bias, checked_targets(targets, rows, weight.size(0)),
                          options, trains);
}

}  // namespace zeroshard
