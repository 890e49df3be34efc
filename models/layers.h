#pragma once

#include <torch/nn.h>

#include <zeroshard/models/language.h>
#include <zeroshard/tensor_parallel.h>

#include "fields.h"

namespace zeroshard::models {

using torch::Tensor;
using Tensors = std::vector<Tensor>;
using Activation = Tensor (*)(const Tensor&);

Tensor silu(const Tensor& x);
/// Returns the activation function that the config names under `key`.
Activation activation(const Fields& fields, std::string_view key, std::string_view fallback);

/// These two functions create layers with Hugging Face's initialization: weights are drawn from a
/// normal distribution with the standard deviation `deviation`, and biases are zero.
torch::nn::Linear linear(int64_t in, int64_t out, double deviation, bool bias = true);
torch::nn::Embedding embedding(int64_t count, int64_t width, double deviation,
                               std::optional<int64_t> padding = std::nullopt);
/// Wraps `table` as the token embedding, which tensor parallelism splits by vocabulary. `tied` says
/// whether the output layer shares the table's weight.
VocabParallelEmbedding token_embedding(torch::nn::Embedding table, bool tied);
torch::nn::LayerNorm layer_norm(int64_t width, double epsilon);

/// The number of targets that a loss does not ignore.
double count_labels(const Tensor& targets);

/// Puts a module in evaluation mode while it lives, and then gives each submodule its own earlier
/// mode back.
class EvaluationMode {
 public:
  explicit EvaluationMode(torch::nn::Module& module);
  EvaluationMode(const EvaluationMode&) = delete;
  EvaluationMode& operator=(const EvaluationMode&) = delete;
  ~EvaluationMode();

 private:
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;  // Parents come before their children.
};

/// Throws if the config asks for attention in both directions, which would show a language model
/// its targets.
void require_causal(const Fields& fields);

/// Returns the number of attention heads under `key`. Throws unless the tensor-parallel degree
/// divides that number.
int64_t head_count(const Fields& fields, std::string_view key, int64_t fallback);

/// Registers and returns an empty module, whose only purpose is to add `name` to the dotted names
/// of its children so that they match Hugging Face's.
torch::nn::Module& add_level(torch::nn::Module& parent, const std::string& name);

/// Reshapes [batch, positions, heads * head_size] to [batch, heads, positions, head_size].
Tensor split_heads(const Tensor& x, int64_t head_size);

/// Computes scaled dot-product attention, optionally with a key-value cache.
struct Attention {
  bool causal = false;
  double dropout = 0;
  std::optional<double> scale;
  /// If not null, the new keys and values are appended to this cache.
  KvCache::Layer* cache = nullptr;
  /// The mesh whose tensor-parallel ranks split the heads, or null if the heads are never split.
  const Mesh* mesh = nullptr;
  /// If defined, this says which keys each query sees, in place of `causal`.
  Tensor visible;
  SequenceSplit split;

  /// Takes tensors in the layout of `split_heads`, and returns [batch, positions, heads *
  /// head_size]. The keys and values may have fewer heads than the query (grouped-query attention).
  Tensor operator()(const Tensor& query, const Tensor& keys, const Tensor& values) const;

 private:
  Tensor at_all_positions(const Tensor& query, Tensor keys, Tensor values) const;
};

/// Returns `function(x)`, by `tiled` if `is_tiled`. The function uses the modules' parameters.
Tensor per_token(bool is_tiled, const std::function<Tensor(const Tensor&)>& function,
                 const Tensor& x, std::initializer_list<const torch::nn::Module*> modules);

/// Returns the cache entry of `layer`, creating it if necessary, or null if `inputs` has no cache.
KvCache::Layer* cache_layer(const DecoderInputs& inputs, size_t layer);

}  // namespace zeroshard::models
