#include "layers.h"

#include <zeroshard/recompute.h>

#include "base/fail.h"

namespace zeroshard::models {

Tensor silu(const Tensor& x) { return torch::silu(x); }

Activation activation(const Fields& fields, std::string_view key, std::string_view fallback) {
  const std::string name = fields.word(key, fallback);
  if (name == "gelu") return [](const Tensor& x) { return torch::gelu(x); };
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") {
    return [](const Tensor& x) { return torch::gelu(x, "tanh"); };
  }
  if (name == "relu") return [](const Tensor& x) { return torch::relu(x); };
  if (name == "silu" || name == "swish") return silu;
  fields.refuse(key, "Use gelu, gelu_new, relu or silu.");
}

torch::nn::Linear linear(int64_t in, int64_t out, double deviation, bool bias) {
  torch::nn::Linear layer(torch::nn::LinearOptions(in, out).bias(bias));
  torch::nn::init::normal_(layer->weight, 0, deviation);
  if (bias) torch::nn::init::zeros_(layer->bias);
  return layer;
}

torch::nn::Embedding embedding(int64_t count, int64_t width, double deviation,
                               std::optional<int64_t> padding) {
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(count, width).padding_idx(padding));
  torch::nn::init::normal_(table->weight, 0, deviation);
  const torch::NoGradGuard no_grad;
  if (padding) table->weight[*padding].zero_();
  return table;
}

VocabParallelEmbedding token_embedding(torch::nn::Embedding table, bool tied) {
  // Use a sparse gradient for a sharded embedding that is tied to the output layer. Autograd then
  // adds a few rows to the output layer's dense gradient, instead of zeroing and adding a second
  // full table, and the sum is still dense. Do this only for fp32 on the CPU, because in 16 bits or
  // on a GPU the dense kernel has smaller rounding errors.
  table->options.sparse(tied && info(table->weight) && table->weight.is_cpu() &&
                        table->weight.scalar_type() == torch::kFloat);
  return VocabParallelEmbedding(table);
}

double count_labels(const Tensor& targets) { return targets.ne(-100).sum().item<double>(); }

EvaluationMode::EvaluationMode(torch::nn::Module& module)
    : modes_{{&module, module.is_training()}} {
  for (const auto& child : module.modules(/*include_self=*/false))
    modes_.emplace_back(child.get(), child->is_training());
  module.eval();
}

EvaluationMode::~EvaluationMode() {
  for (const auto& [module, training] : modes_) {
    if (module->is_training() != training) module->train(training);
  }
}

void require_causal(const Fields& fields) {
  if (!fields.flag("is_causal", true))
    fields.refuse("is_causal", "These models attend only to earlier tokens. Remove the key.");
}

int64_t head_count(const Fields& fields, std::string_view key, int64_t fallback) {
  const int64_t heads = fields.size(key, fallback);
  if (const int ranks = ZeroInit::current_mesh().tensor_size(); heads % ranks != 0) {
    fields.refuse(key, text("Each tensor-parallel rank takes whole heads, and ", ranks,
                            " does not divide ", heads, ". Choose a degree (--tp) that does."));
  }
  return heads;
}

torch::nn::LayerNorm layer_norm(int64_t width, double epsilon) {
  return torch::nn::LayerNorm(torch::nn::LayerNormOptions({width}).eps(epsilon));
}

torch::nn::Module& add_level(torch::nn::Module& parent, const std::string& name) {
  return *parent.register_module(name, std::make_shared<torch::nn::Module>());
}

Tensor split_heads(const Tensor& x, int64_t head_size) {
  return x.unflatten(2, {-1, head_size}).transpose(1, 2);
}

Tensor Attention::operator()(const Tensor& query, const Tensor& keys, const Tensor& values) const {
  const auto whole = [this](const Tensor& own_query, const Tensor& own_keys,
                            const Tensor& own_values, int64_t /*first_head*/) {
    return at_all_positions(own_query, own_keys, own_values);
  };
  return split.attend(query, keys, values, whole).transpose(1, 2).flatten(2);
}

Tensor Attention::at_all_positions(const Tensor& query, Tensor keys, Tensor values) const {
  if (cache != nullptr && cache->keys.defined()) {
    keys = torch::cat({cache->keys, keys}, 2);
    values = torch::cat({cache->values, values}, 2);
  }
  if (cache != nullptr) *cache = {keys, values};
  // `is_causal` aligns the first query with the first key. With cached keys, the last query must be
  // aligned with the last key instead, so build the mask explicitly. A single query needs no mask.
  const int64_t earlier = keys.size(2) - query.size(2);
  std::optional<Tensor> mask;
  if (visible.defined()) {
    mask = visible;
  } else if (causal && earlier > 0 && query.size(2) > 1) {
    mask = torch::ones({query.size(2), keys.size(2)}, query.options().dtype(torch::kBool))
               .tril(earlier);
  }
  std::optional<SliceRandomness> own_masks;
  if (mesh != nullptr && dropout > 0) own_masks.emplace(*mesh);
  return torch::scaled_dot_product_attention(query, keys, values, mask, dropout,
                                             causal && earlier == 0 && !mask, scale,
                                             /*enable_gqa=*/keys.size(1) != query.size(1));
}

Tensor per_token(bool is_tiled, const std::function<Tensor(const Tensor&)>& function,
                 const Tensor& x, std::initializer_list<const torch::nn::Module*> modules) {
  if (!is_tiled) return function(x);
  Tensors weights;
  for (const torch::nn::Module* module : modules)
    std::ranges::copy(module->parameters(), std::back_inserter(weights));
  return tiled(function, x, weights);
}

KvCache::Layer* cache_layer(const DecoderInputs& inputs, size_t layer) {
  if (inputs.cache == nullptr) return nullptr;
  if (inputs.cache->layers.size() <= layer) inputs.cache->layers.resize(layer + 1);
  return &inputs.cache->layers[layer];
}

}  // namespace zeroshard::models
