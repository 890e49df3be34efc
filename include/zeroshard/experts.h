// A mixture of experts sends each token to a few of a layer's experts. The layer keeps each kind of
// weight in one *stack*, a parameter whose first index is the expert.
//
// With "expert_parallel" in the config, each rank computes only its own experts, and tokens travel
// to them and back. A stack keeps its whole shape, and is saved and loaded as any parameter is.
#pragma once

#include <functional>
#include <memory>

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <zeroshard/export.h>
#include <zeroshard/parameters.h>

namespace zeroshard {

/// The tokens that have come to this rank's experts.
class ZEROSHARD_API RoutedTokens {
 public:
  /// One row for each token and each of its experts here, sorted by expert.
  const at::Tensor& rows() const;
  /// The number of each row's expert, as an index into a stack.
  at::Tensor experts() const;
  /// Multiplies each row of `input` by its expert's matrix, in the stack's dtype. The stack is
  /// [experts, out, in], or if `transposed`, [experts, in, out]. Call this even if there is no row.
  at::Tensor linear(const at::Tensor& input, const at::Tensor& stack,
                    bool transposed = false) const;

  /// Internal.
  struct Impl;
  explicit RoutedTokens(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

 private:
  std::shared_ptr<const Impl> impl_;
};

/// Runs each token through its experts, and returns the weighted sum of their results. No token is
/// dropped. `tokens` is [T, width], and `chosen` and `weights` are [T, k]. `stack` is any of the
/// layer's stacks, and `compute` returns one row of results for each of its rows.
///
/// Tokens travel only if all ranks make the call, with the same `variant`, which tells apart calls
/// whose `compute` differs. Otherwise a rank gathers the whole stacks. If tokens have travelled,
/// all ranks or none must run backward through the result.
ZEROSHARD_API at::Tensor run_experts(const at::Tensor& tokens, const at::Tensor& chosen,
                                     const at::Tensor& weights, const at::Tensor& stack,
                                     const std::function<at::Tensor(const RoutedTokens&)>& compute,
                                     const std::string& variant = "");

/// Experts that are SwiGLU feed-forward networks, with the parameters that transformers' have.
class ZEROSHARD_API ExpertsImpl : public torch::nn::Module, public HasExperts {
 public:
  ExpertsImpl(int64_t experts, int64_t width, int64_t inner_width);
  /// The arguments are those of `run_experts`.
  at::Tensor forward(const at::Tensor& tokens, const at::Tensor& chosen, const at::Tensor& weights);

  at::Tensor gate_up_proj;  ///< [experts, 2 * inner_width, width], with the gate first.
  at::Tensor down_proj;     ///< [experts, width, inner_width]
};
TORCH_MODULE(Experts);

}  // namespace zeroshard
