#pragma once

#include <torch/nn.h>

#include <zeroshard/models/language.h>
#include <zeroshard/tensor_parallel.h>

#include "fields.h"

namespace zeroshard::models {

using torch::Tensor;
using Tensors = std::vector<Tensor>;
using Activation = Tensor (*)(const Tensor&);

Activation activation(const Fields& fields, std::string_view key, std::string_view fallback);

/// Hugging Face's initialization: normal weights and zero biases.
torch::nn::Linear linear(int64_t in, int64_t out, double deviation, bool bias = true);
torch::nn::Embedding embedding(int64_t count, int64_t width, double deviation,
                               std::optional<int64_t> padding = std::nullopt);
/// The embedding of tokens, which is split under tensor parallelism.
VocabParallelEmbedding token_embedding(torch::nn::Embedding table, bool tied);
torch::nn::LayerNorm layer_norm(int64_t width, double epsilon);

/// The number of heads under `key`, which the tensor-parallel degree must divide.
int64_t head_count(const Fields& fields, std::string_view key, int64_t fallback);

/// Adds a module that only gives its children's names one more level.
torch::nn::Module& add_level(torch::nn::Module& parent, const std::string& name);

/// [batch, positions, heads x size] to [batch, heads, positions, size].
Tensor split_heads(const Tensor& x, int64_t head_size);

struct Attention {
  bool causal = false;
  double dropout = 0;
  std::optional<double> scale;
  KvCache::Layer* cache = nullptr;  // Is extended by the new keys and values.
  const Mesh* mesh = nullptr;       // The ranks among which the heads are split, if they are.

  /// Takes split heads, of which keys and values may have fewer, and returns merged ones.
  Tensor operator()(const Tensor& query, Tensor keys, Tensor values) const;
};

KvCache::Layer* cache_layer(const DecoderInputs& inputs, size_t layer);

}  // namespace zeroshard::models
