// Cross-entropy needs two numbers from each row of logits: their log-sum-exp, and the target's
// logit. Both can be put together from pieces of the vocabulary, on one rank or on several.

#include <torch/csrc/autograd/custom_function.h>

#include <zeroshard/long_sequences.h>
#include <zeroshard/tensor_parallel.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "dispatch/adapted.h"
#include "dispatch/hold_data.h"
#include "kernels/logits.h"
#include "parallel/targets.h"
#include "parameter/owner.h"

namespace zeroshard {
namespace {

at::ScalarType wide_dtype(const at::Tensor& tensor) {
  return at::promote_types(tensor.scalar_type(), at::kFloat);
}

/// Each target's column within one piece of the vocabulary. A target outside the piece is a miss:
/// its column is clamped into the piece, and the logit that it picks is replaced by zero.
struct Hits {
  Hits(const at::Tensor& targets, Range piece) {
    const at::Tensor shifted = (targets - piece.begin).unsqueeze(1);
    columns = shifted.clamp(0, piece.size() - 1);
    misses = columns != shifted;
  }
  at::Tensor pick(const at::Tensor& logits) const {
    return logits.gather(1, columns).masked_fill(misses, 0);
  }

  at::Tensor columns;
  at::Tensor misses;
};

/// Returns memory for the gradient of a weight that `hold_data` holds. The memory may be that of
/// the gathered weight, so each piece must be read for the last time before its gradient is
/// written.
at::Tensor gradient_buffer(const at::Tensor& weight) {
  ShardedParameter* parameter = ShardedParameter::of(weight);
  if (parameter == nullptr || parameter->owner() == nullptr)
    return allocate(weight.numel(), weight.scalar_type(), weight.device());
  const bool all_of_it = weight.is_contiguous() && weight.numel() == parameter->numel();
  const at::Tensor gathered = all_of_it ? parameter->give_up_unsharded() : at::Tensor();
  return gathered.defined() ? gathered
                            : parameter->groups().pool->take(weight.numel(), weight.scalar_type());
}

std::vector<Range> vocabulary_pieces(const at::Tensor& hidden, int64_t vocabulary) {
  // On a CPU, a piece's logits should fit in the cache. On a GPU, a piece should be large enough
  // that the time to launch its kernels does not matter.
  const int64_t elements = int64_t{1} << (hidden.is_cpu() ? 19 : 26);
  const int64_t columns = round_up(elements / std::max<int64_t>(1, hidden.size(0)) + 1, 1024);
  std::vector<Range> pieces;
  for (int64_t begin = 0; begin < vocabulary; begin += columns)
    pieces.push_back({begin, std::min(vocabulary, begin + columns)});
  return pieces;
}

/// Computes each row's log-sum-exp and target logit, as two columns, for the logits `hidden` x
/// `weight`. Forward keeps at most `room` logits, and backward computes the others again.
struct LogitSummary : torch::autograd::Function<LogitSummary> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& hidden,
                            const at::Tensor& weight, const at::Tensor& targets, int64_t room) {
    // This shows UnshardGuard that grad mode is off for a Function, and not for an evaluation.
    const c10::AutoFwGradMode in_function(false);
    const auto held = hold_data({hidden, weight});
    const PlainTensors plain;
    std::vector<at::Tensor> saved{hidden, weight, targets, at::Tensor()};
    at::Tensor total;
    at::Tensor picked;
    for (const Range piece : vocabulary_pieces(hidden, weight.size(0))) {
      const at::Tensor logits = at::mm(hidden, slice(weight, piece).t());
      const at::Tensor own = row_log_sum_exp(logits);
      const at::Tensor hit = Hits(targets, piece).pick(logits).to(own.scalar_type());
      total = total.defined() ? at::logaddexp(total, own) : own;
      picked = picked.defined() ? picked + hit : hit;
      room -= logits.numel();
      if (room >= 0) saved.push_back(logits);
    }
    saved[3] = total;
    context->save_for_backward(saved);
    return at::cat({total, picked}, 1);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    if (at::GradMode::is_enabled()) {
      fail(
          "zs::linear_cross_entropy has no second derivative. Compute the logits for "
          "create_graph.");
    }
    const auto saved = context->get_saved_variables();
    const auto& [hidden, weight, targets, total] = std::tie(saved[0], saved[1], saved[2], saved[3]);
    const auto held = hold_data({hidden, weight});
    const PlainTensors plain;
    at::Tensor to_hidden;
    at::Tensor to_weight;
    if (hidden.requires_grad()) to_hidden = at::zeros_like(hidden, total.scalar_type());
    if (weight.requires_grad()) to_weight = gradient_buffer(weight).resize_(weight.sizes());
    const at::Tensor to_total = gradients[0].narrow(1, 0, 1).contiguous();
    auto kept = saved.begin() + 4;
    for (const Range piece : vocabulary_pieces(hidden, weight.size(0))) {
      const at::Tensor rows = slice(weight, piece);
      const Hits hits(targets, piece);
      const at::Tensor to_logits =
          logit_gradient(kept != saved.end() ? *kept++ : at::mm(hidden, rows.t()),
                         {total, to_total, hits.columns,
                          gradients[0].narrow(1, 1, 1).masked_fill(hits.misses, 0)});
      if (to_hidden.defined()) to_hidden.add_(at::mm(to_logits, rows));
      if (!to_weight.defined()) continue;
      at::Tensor place = slice(to_weight, piece);
      at::mm_out(place, to_logits.t(), hidden);
    }
    return {to_hidden, to_weight, at::Tensor(), at::Tensor()};
  }
};

at::Tensor mean_loss(const at::Tensor& summary, const at::Tensor& targets, const Mesh& mesh) {
  at::Tensor losses;
  if (mesh.tensor_size() == 1) {
    losses = summary.select(1, 0) - summary.select(1, 1);
  } else {
    // Gather the targets too, and check that they match. Activations are summed over these ranks,
    // so nothing else would reveal that their batches differ.
    const at::Tensor own = targets.to(summary.scalar_type()).unsqueeze(1);
    const at::Tensor all =
        join_slices(at::cat({summary, own}, 1).unsqueeze(2), mesh.tensor_size(), mesh);
    at::_assert_async((all.select(1, 2) == own).all(),
                      "the tensor-parallel ranks have different targets. Give them the same "
                      "batch: choose it by mesh.data_rank(), and not by rank()");
    losses = all.select(1, 0).logsumexp(1) - all.select(1, 1).sum(1);
  }
  const at::Tensor skipped = targets == kSkipped;
  return losses.masked_fill(skipped, 0).sum() / skipped.logical_not().sum().clamp_min(1);
}

}  // namespace

at::Tensor vocab_parallel_cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                                        int64_t vocabulary, const Mesh& mesh) {
  const Range own = Split{{vocabulary}, 0, 1, mesh.tensor_size(), mesh.tensor_rank()}.span();
  if (logits.size(-1) != own.size()) {
    fail("the logits have ", logits.size(-1), " entries, but this rank's slice of a vocabulary of ",
         vocabulary, " has ", own.size(), ". Give the size of the unsplit vocabulary.");
  }
  const at::Tensor rows = logits.reshape({-1, own.size()}).to(wide_dtype(logits));
  const at::Tensor flat = checked_targets(targets, rows, vocabulary);
  return mean_loss(at::cat({rows.logsumexp(1, true), Hits(flat, own).pick(rows)}, 1), flat, mesh);
}

at::Tensor linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight,
                                const at::Tensor& targets) {
  const ShardedParameter* parameter = ShardedParameter::of(weight);
  const bool is_split = parameter != nullptr && parameter->spec().split;
  const Split split = is_split ? parameter->layout().slice() : Split{weight.sizes().vec()};
  if (weight.dim() != 2 || weight.numel() == 0 || weight.size(1) != hidden.size(-1) ||
      split.dim != 0 || split.fused != 1 || split.slice_shape() != weight.sizes()) {
    fail("zs::linear_cross_entropy needs a weight of shape [vocabulary, ", hidden.size(-1),
         "] that is whole or split by rows, but got ", weight.sizes(), ".");
  }
  const bool is_tiled = LongSequences::of(weight).tiled_loss;
  // A split head has no row's log-sum-exp before all ranks have seen the row, so it takes two
  // passes.
  if (is_tiled && !is_split) {
    const at::Tensor flat = upload(targets, weight.device());
    return tiled_cross_entropy(hidden, weight, flat) / flat.ne(kSkipped).sum().clamp_min(1);
  }
  const Mesh mesh = is_split ? parameter->groups().mesh.handle() : Mesh::solo();
  const at::Tensor rows =
      copy_to_slices(hidden, mesh).reshape({-1, weight.size(1)}).to(weight.scalar_type());
  const at::Tensor flat = checked_targets(targets, rows, split.shape[0]);
  const bool keeps_logits = at::GradMode::is_enabled() && !is_tiled;
  const at::Tensor summary =
      LogitSummary::apply(rows, with_adapter(weight), flat - split.span().begin,
                          keeps_logits ? std::max<int64_t>(weight.numel(), 1 << 24) : 0);
  return mean_loss(summary, flat, mesh);
}

}  // namespace zeroshard
