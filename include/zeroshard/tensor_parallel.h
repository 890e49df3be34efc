#pragma once

// Tensor parallelism, as in Megatron. Build and initialize an ordinary layer in a ZeroInit scope
// whose mesh has a `tensor_size` above 1, and pass the layer to one of the classes below. Each rank
// then keeps one part of the layer's weight, which is called the rank's slice. Outside such a
// scope, these classes behave like ordinary layers.
//
// The forward and backward passes are collective within a tensor-parallel group, which is a set of
// ranks that take the same batch.

#include <torch/nn/modules/embedding.h>

#include <zeroshard/mesh.h>
#include <zeroshard/parameters.h>

namespace zeroshard {

struct ParallelLinearOptions {
  /// The number of equal parts, such as queries, keys and values, that are concatenated in the
  /// split dimension. Each rank gets a slice of every part. The split dimension is the output
  /// features of a column-parallel layer, or the input features of a row-parallel layer.
  int64_t fused = 1;
  /// If true, the weight has the shape [in, out], as in GPT-2, rather than [out, in].
  bool transposed = false;
};

/// A linear layer that is split by output features. It takes the same input on every rank of the
/// tensor-parallel group, and returns this rank's slice of the output features.
class ZEROSHARD_API ColumnParallelLinearImpl : public torch::nn::Module, public LinearLayout {
 public:
  /// Takes over the parameters `weight` and `bias` of a module such as `torch::nn::Linear`.
  explicit ColumnParallelLinearImpl(ModuleRef unsplit, const ParallelLinearOptions& options = {});
  at::Tensor forward(const at::Tensor& input);

  at::Tensor weight, bias;

 private:
  Mesh mesh_;
};
TORCH_MODULE(ColumnParallelLinear);

/// A linear layer that is split by input features. It takes this rank's slice of the input
/// features, and returns the same output on every rank of the tensor-parallel group.
class ZEROSHARD_API RowParallelLinearImpl : public torch::nn::Module, public LinearLayout {
 public:
  explicit RowParallelLinearImpl(ModuleRef unsplit, const ParallelLinearOptions& options = {});
  at::Tensor forward(const at::Tensor& input);

  at::Tensor weight, bias;

 private:
  Mesh mesh_;
};
TORCH_MODULE(RowParallelLinear);

/// An embedding whose vocabulary is split among the ranks of the tensor-parallel group. The number
/// of ranks need not divide the vocabulary size. The output is the same on every rank of the group.
class ZEROSHARD_API VocabParallelEmbeddingImpl : public torch::nn::Module {
 public:
  explicit VocabParallelEmbeddingImpl(const torch::nn::Embedding& unsplit);
  at::Tensor forward(const at::Tensor& tokens);

  at::Tensor weight;

 private:
  Mesh mesh_;
  torch::nn::EmbeddingOptions options_;
};
TORCH_MODULE(VocabParallelEmbedding);

/// Returns the mean cross-entropy of logits that are split along their last dimension. `logits` is
/// this rank's slice, and `vocabulary` is the size of that dimension before the split. Targets of
/// -100 are ignored, and the result is 0 if all are.
ZEROSHARD_API at::Tensor vocab_parallel_cross_entropy(const at::Tensor& logits,
                                                      const at::Tensor& targets, int64_t vocabulary,
                                                      const Mesh& mesh);

/// Returns the mean cross-entropy of the logits `linear(hidden, weight)`. To save memory, the
/// logits are computed for one piece of the vocabulary at a time. `weight` may be unsplit, or split
/// by rows. Targets of -100 are ignored, and the result is 0 if all are. The result has no second
/// derivative.
ZEROSHARD_API at::Tensor linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight,
                                              const at::Tensor& targets);

/// A guard that gives each rank of a tensor-parallel group different random numbers for its
/// lifetime. Use it for dropout on sliced activations, where each slice needs its own mask. Outside
/// the guard, the ranks of the group must draw the same numbers, so that dropout on unsplit
/// activations uses the same mask on all of them.
class ZEROSHARD_API SliceRandomness {
 public:
  explicit SliceRandomness(const Mesh& mesh);
  SliceRandomness(const SliceRandomness&) = delete;
  SliceRandomness& operator=(const SliceRandomness&) = delete;
  ~SliceRandomness();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// The layers above are built from the following functions, which custom layers can use too.

/// Splits a parameter along `dim` among the tensor-parallel ranks of `ZeroInit::current_mesh()`, so
/// that the tensor becomes this rank's slice. `fused` is as in ParallelLinearOptions. Checkpoints
/// and state dicts still hold the unsplit tensor.
ZEROSHARD_API void split_parameter(const at::Tensor& parameter, int64_t dim, int64_t fused = 1);

/// Returns `input` unchanged in forward, and sums its gradient over the tensor-parallel group in
/// backward. Column-parallel layers call this function on their input.
///
/// To let several such layers share one sum, call this function first, and pass the result only to
/// those layers. It may go through views, casts and `recompute` on the way. If it is first mixed
/// with other tensors that require grad, the layers throw.
ZEROSHARD_API at::Tensor copy_to_slices(const at::Tensor& input, const Mesh& mesh);

/// Returns the sum of `term` over the ranks of the tensor-parallel group.
ZEROSHARD_API at::Tensor sum_slices(const at::Tensor& term, const Mesh& mesh);

/// Concatenates the tensor-parallel ranks' slices along the last dimension. `size` is the size of
/// that dimension in the result.
ZEROSHARD_API at::Tensor join_slices(const at::Tensor& slice, int64_t size, const Mesh& mesh);

}  // namespace zeroshard
