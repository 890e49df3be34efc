#pragma once

// Tensor parallelism, as in Megatron. Build and initialize an ordinary layer in a ZeroInit scope
// whose mesh has a `tensor_size`, and hand it to one of these. Anywhere else they are plain layers.
// Their forward and backward passes are collective among the ranks that take the same batch.

#include <torch/nn/modules/embedding.h>

#include <zeroshard/mesh.h>
#include <zeroshard/parameters.h>

namespace zeroshard {

struct ParallelLinearOptions {
  /// The output features are this many equal parts, such as queries, keys and values, and each rank
  /// gets a slice of every part. For a row-parallel layer, the input features.
  int64_t fused = 1;
  /// The weight is [in, out], as in GPT-2.
  bool transposed = false;
};

/// Takes the same input on every rank, and returns the rank's slice of the output features.
class ZEROSHARD_API ColumnParallelLinearImpl : public torch::nn::Module {
 public:
  /// Takes over the parameters `weight` and `bias` of a module such as `torch::nn::Linear`.
  explicit ColumnParallelLinearImpl(ModuleRef unsplit, const ParallelLinearOptions& options = {});
  at::Tensor forward(const at::Tensor& input);

  at::Tensor weight, bias;

 private:
  Mesh mesh_;
  bool transposed_;
};
TORCH_MODULE(ColumnParallelLinear);

/// Takes the rank's slice of the input features, and returns the same output on every rank.
class ZEROSHARD_API RowParallelLinearImpl : public torch::nn::Module {
 public:
  explicit RowParallelLinearImpl(ModuleRef unsplit, const ParallelLinearOptions& options = {});
  at::Tensor forward(const at::Tensor& input);

  at::Tensor weight, bias;

 private:
  Mesh mesh_;
  bool transposed_;
};
TORCH_MODULE(RowParallelLinear);

/// Holds a slice of the vocabulary, which may have any size, and returns the same on every rank.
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

/// The mean cross-entropy, given the rank's slice of logits whose last dimension has `vocabulary`
/// entries when unsplit. Targets of -100 are skipped.
ZEROSHARD_API at::Tensor vocab_parallel_cross_entropy(const at::Tensor& logits,
                                                      const at::Tensor& targets, int64_t vocabulary,
                                                      const Mesh& mesh);

/// The same for the logits `linear(hidden, weight)`, which it computes in pieces. `weight` may be
/// whole, or split by rows. There is no second derivative.
ZEROSHARD_API at::Tensor linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight,
                                              const at::Tensor& targets);

/// While it lives, random operations differ between the ranks that take the same batch, as dropout
/// on slices must. Outside it they are alike there, as dropout on everything else must be.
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

// What the layers are made of.

/// Leaves the rank with its slice of a parameter along `dim`, in `ZeroInit::current_mesh()`.
/// Checkpoints and state dicts still hold the unsplit tensor.
ZEROSHARD_API void split_parameter(const at::Tensor& parameter, int64_t dim, int64_t fused = 1);

/// The input, whose gradient will be summed over the slices. Column-parallel layers call it. To let
/// several share one sum, call it first and give the result to them alone and directly: not
/// through a view, a cast or `recompute`, after which they would sum it again.
ZEROSHARD_API at::Tensor copy_to_slices(const at::Tensor& input, const Mesh& mesh);

/// The sum of the ranks' terms.
ZEROSHARD_API at::Tensor sum_slices(const at::Tensor& term, const Mesh& mesh);

/// Joins the ranks' slices of a last dimension that has `size` entries when unsplit.
ZEROSHARD_API at::Tensor join_slices(const at::Tensor& slice, int64_t size, const Mesh& mesh);

}  // namespace zeroshard
