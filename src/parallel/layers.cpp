#include <ATen/ATen.h>

#include <zeroshard/tensor_parallel.h>
#include <zeroshard/zero_init.h>

#include "base/fail.h"
#include "base/split.h"

namespace zeroshard {
namespace {

/// Registers the weight and the bias of `unsplit` with `layer`, and returns them.
std::pair<at::Tensor, at::Tensor> take_over(torch::nn::Module& layer,
                                            const torch::nn::Module& unsplit) {
  const auto parameters = unsplit.named_parameters();
  const at::Tensor* weight = parameters.find("weight");
  const at::Tensor* bias = parameters.find("bias");
  if (weight == nullptr || weight->dim() != 2 || parameters.size() != (bias != nullptr ? 2U : 1U)) {
    fail("a parallel layer cannot be made of a ", unsplit.name(),
         ". Give a module whose only parameters are a matrix `weight` and perhaps a `bias`.");
  }
  const auto own = [&](const char* name, const at::Tensor* tensor) {
    return tensor != nullptr ? layer.register_parameter(name, *tensor, tensor->requires_grad())
                             : at::Tensor();
  };
  return {own("weight", weight), own("bias", bias)};
}

}  // namespace

ColumnParallelLinearImpl::ColumnParallelLinearImpl(ModuleRef unsplit,
                                                   const ParallelLinearOptions& options)
    : LinearLayout{options.transposed}, mesh_(ZeroInit::current_mesh()) {
  std::tie(weight, bias) = take_over(*this, unsplit.get());
  split_parameter(weight, is_transposed ? 1 : 0, options.fused);
  if (bias.defined()) split_parameter(bias, 0, options.fused);
}

at::Tensor ColumnParallelLinearImpl::forward(const at::Tensor& input) {
  return at::linear(copy_to_slices(input, mesh_), is_transposed ? weight.t() : weight, bias);
}

RowParallelLinearImpl::RowParallelLinearImpl(ModuleRef unsplit,
                                             const ParallelLinearOptions& options)
    : LinearLayout{options.transposed}, mesh_(ZeroInit::current_mesh()) {
  std::tie(weight, bias) = take_over(*this, unsplit.get());
  split_parameter(weight, is_transposed ? 0 : 1, options.fused);
}

at::Tensor RowParallelLinearImpl::forward(const at::Tensor& input) {
  const at::Tensor matrix = is_transposed ? weight.t() : weight;
  if (mesh_.tensor_size() == 1) return at::linear(input, matrix, bias);
  const at::Tensor sum = sum_slices(at::linear(input, matrix), mesh_);
  // Under autocast the sum has a 16-bit dtype, which adding an fp32 bias would widen.
  return bias.defined() ? sum + bias.to(sum.scalar_type()) : sum;
}

VocabParallelEmbeddingImpl::VocabParallelEmbeddingImpl(const torch::nn::Embedding& unsplit)
    : mesh_(ZeroInit::current_mesh()), options_(unsplit->options) {
  if (options_.max_norm() || options_.scale_grad_by_freq()) {
    fail("zs::VocabParallelEmbedding has no max_norm or scale_grad_by_freq. Turn them off.");
  }
  weight = take_over(*this, *unsplit).first;
  split_parameter(weight, 0);
}

at::Tensor VocabParallelEmbeddingImpl::forward(const at::Tensor& tokens) {
  const int64_t vocabulary = options_.num_embeddings();
  const int64_t padding = options_.padding_idx().value_or(-1);
  if (mesh_.tensor_size() == 1)
    return at::embedding(weight, tokens, padding, false, options_.sparse());
  at::_assert_async((tokens >= 0).logical_and_(tokens < vocabulary).all(),
                    "a token is outside the vocabulary");
  const Range own = Split{{vocabulary}, 0, 1, mesh_.tensor_size(), mesh_.tensor_rank()}.span();
  const at::Tensor shifted = tokens - own.begin;
  const at::Tensor rows = shifted.clamp(0, own.size() - 1);
  const bool pads = padding >= own.begin && padding < own.end;
  const at::Tensor found =
      at::embedding(weight, rows, pads ? padding - own.begin : -1, false, options_.sparse());
  return sum_slices(found.masked_fill((rows != shifted).unsqueeze(-1), 0), mesh_);
}

}  // namespace zeroshard
