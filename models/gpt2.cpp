#include <zeroshard/recompute.h>

#include "base/fail.h"
#include "layers.h"

namespace zeroshard::models {
namespace {

/// Returns the key under which the config has one of GPT-2's sizes. As in `transformers`, the name
/// that other models use wins.
const char* key_for(const Fields& in, const char* own, const char* common) {
  return in.has(common) ? common : own;
}
const char* width_key(const Fields& in) { return key_for(in, "n_embd", "hidden_size"); }
const char* heads_key(const Fields& in) { return key_for(in, "n_head", "num_attention_heads"); }

struct Sizes {
  explicit Sizes(const Fields& in)
      : layers(in.size(key_for(in, "n_layer", "num_hidden_layers"), 12, Fields::kMostLayers)),
        width(in.size(width_key(in), 768)),
        head(in.divide(width, width_key(in), head_count(in, heads_key(in), 12), heads_key(in))),
        inner(in.size("n_inner", 4 * width)),
        deviation(in.number("initializer_range", 0.02)),
        epsilon(in.number("layer_norm_epsilon", 1e-5)),
        attention_dropout(in.number("attn_pdrop", 0.1, 1)),
        residual_dropout(in.number("resid_pdrop", 0.1, 1)),
        scale(in.flag("scale_attn_weights", true) ? 1 / std::sqrt(head) : 1),
        scale_by_layer(in.flag("scale_attn_by_inverse_layer_idx", false)),
        cross_attention(in.flag("add_cross_attention", false)),
        activate(activation(in, "activation_function", "gelu_new")) {}

  /// Returns the initial standard deviation of the projections into the residual stream. As in
  /// GPT-2, it shrinks with the square root of the number of those projections, which is two per
  /// layer.
  double residual_deviation() const { return deviation / std::sqrt(2 * layers); }

  int64_t layers, width, head, inner;
  double deviation, epsilon, attention_dropout, residual_dropout, scale;
  bool scale_by_layer, cross_attention;
  Activation activate;
};

/// Registers a linear layer whose weight has the shape [in, out], like Hugging Face's Conv1D.
template <typename Layer>
Layer add_conv(torch::nn::Module& parent, const char* name, int64_t in, int64_t out,
               double deviation, int64_t fused = 1) {
  torch::nn::Module unsplit;
  torch::nn::init::normal_(unsplit.register_parameter("weight", torch::empty({in, out})), 0,
                           deviation);
  torch::nn::init::zeros_(unsplit.register_parameter("bias", torch::empty({out})));
  return parent.register_module(name,
                                Layer(unsplit, ParallelLinearOptions{fused, /*transposed=*/true}));
}

struct Gpt2Attention : torch::nn::Module {
  Gpt2Attention(const Sizes& sizes, int64_t layer, bool cross)
      : head(sizes.head),
        dropout(sizes.attention_dropout),
        scale(sizes.scale / static_cast<double>(sizes.scale_by_layer ? layer + 1 : 1)) {
    const int64_t width = sizes.width;
    const int64_t parts = cross ? 2 : 3;
    fused = add_conv<ColumnParallelLinear>(*this, "c_attn", width, parts * width, sizes.deviation,
                                           parts);
    if (cross)
      query = add_conv<ColumnParallelLinear>(*this, "q_attn", width, width, sizes.deviation);
    output = add_conv<RowParallelLinear>(*this, "c_proj", width, width, sizes.residual_deviation());
  }

  /// Computes the queries from `x`, and the keys and values from `source`. For self-attention, pass
  /// the same tensor as both.
  Tensor forward(const Tensor& x, const Tensor& source, const Tensor& visible,
                 KvCache::Layer* cache, const SequenceSplit& split) {
    std::vector<Tensor> parts = fused->forward(source).chunk(query ? 2 : 3, 2);
    if (query) parts.insert(parts.begin(), query->forward(x));
    const Attention attend{!query, is_training() ? dropout : 0, scale, cache, &mesh, visible,
                           split};
    return output->forward(attend(split_heads(parts[0], head), split_heads(parts[1], head),
                                  split_heads(parts[2], head)));
  }

  int64_t head;
  double dropout, scale;
  Mesh mesh = ZeroInit::current_mesh();
  ColumnParallelLinear fused{nullptr}, query{nullptr};
  RowParallelLinear output{nullptr};
};

struct Block : torch::nn::Module {
  Block(const Sizes& sizes, int64_t layer)
      : dropout(sizes.residual_dropout), activate(sizes.activate) {
    attention_norm = register_module("ln_1", layer_norm(sizes.width, sizes.epsilon));
    attention = register_module("attn", std::make_shared<Gpt2Attention>(sizes, layer, false));
    mlp_norm = register_module("ln_2", layer_norm(sizes.width, sizes.epsilon));
    if (sizes.cross_attention) {
      cross =
          register_module("crossattention", std::make_shared<Gpt2Attention>(sizes, layer, true));
      cross_norm = register_module("ln_cross_attn", layer_norm(sizes.width, sizes.epsilon));
    }
    torch::nn::Module& mlp = add_level(*this, "mlp");
    up = add_conv<ColumnParallelLinear>(mlp, "c_fc", sizes.width, sizes.inner, sizes.deviation);
    down = add_conv<RowParallelLinear>(mlp, "c_proj", sizes.inner, sizes.width,
                                       sizes.residual_deviation());
  }

  /// `inputs` holds the hidden states, optionally followed by the encoder's hidden states.
  Tensor forward(const Tensors& inputs, const Tensor& visible, KvCache::Layer* cache,
                 const SequenceSplit& split) {
    Tensor x = inputs.front();
    const auto add = [&](const Tensor& change) {
      x = x + torch::dropout(change, dropout, is_training());
    };
    const Tensor normed = attention_norm(x);
    add(attention->forward(normed, normed, visible, cache, split));
    if (inputs.size() > 1) add(cross->forward(cross_norm(x), inputs.back(), {}, nullptr, {}));
    const auto mlp =
        [self = std::static_pointer_cast<Block>(shared_from_this())](const Tensor& given) {
          return self->down->forward(self->activate(self->up->forward(self->mlp_norm(given))));
        };
    add(per_token(LongSequences::of(mlp_norm->weight).tiled_mlp, mlp, x,
                  {mlp_norm.get(), up.get(), down.get()}));
    return x;
  }

  double dropout;
  Activation activate;
  torch::nn::LayerNorm attention_norm{nullptr}, cross_norm{nullptr}, mlp_norm{nullptr};
  std::shared_ptr<Gpt2Attention> attention, cross;
  ColumnParallelLinear up{nullptr};
  RowParallelLinear down{nullptr};
};

}  // namespace

struct Gpt2::Body : torch::nn::Module {
  double dropout = 0;
  VocabParallelEmbedding tokens{nullptr};
  torch::nn::Embedding positions{nullptr};
  std::vector<std::shared_ptr<Block>> blocks;
  torch::nn::LayerNorm norm{nullptr};
};

Gpt2::Gpt2(const ModelConfig& config)
    : LanguageModel(config.with(R"({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]})")),
      body_(register_module("transformer", std::make_shared<Body>())) {
  const Fields in(config);
  const Sizes sizes(in);
  const int64_t positions = in.size(key_for(in, "n_positions", "max_position_embeddings"), 1024);
  Body& body = *body_;
  body.dropout = in.number("embd_pdrop", 0.1, 1);
  const bool tied = in.flag("tie_word_embeddings", true);
  body.tokens = body.register_module(
      "wte",
      token_embedding(embedding(in.size("vocab_size", 50257), sizes.width, sizes.deviation), tied));
  body.positions = body.register_module("wpe", embedding(positions, sizes.width, sizes.deviation));
  torch::nn::Module& list = add_level(body, "h");
  for (int64_t layer = 0; layer < sizes.layers; ++layer) {
    body.blocks.push_back(list.register_module(text(layer), std::make_shared<Block>(sizes, layer)));
  }
  body.norm = body.register_module("ln_f", layer_norm(sizes.width, sizes.epsilon));
  finish_building(body.tokens->weight, tied, sizes.deviation, positions);
}

Tensor Gpt2::hidden_states(const Tensor& tokens, int64_t first_position,
                           const DecoderInputs& inputs, const SequenceSplit& split) {
  Body& body = *body_;
  const Tensor words = body.tokens(tokens);
  const Tensor places = body.positions(
      inputs.positions.defined()
          ? inputs.positions
          : torch::arange(first_position, first_position + tokens.size(1), tokens.options()));
  Tensors state{torch::dropout(words + places, body.dropout, is_training())};
  if (inputs.encoder_states.defined()) {
    if (!body.blocks.front()->cross) {
      fail(config().origin(),
           " has no cross-attention for the encoder's states. Set \"add_cross_attention\".");
    }
    state.push_back(inputs.encoder_states.to(words.scalar_type()));
  }
  for (size_t layer = 0; layer < body.blocks.size(); ++layer) {
    const auto run = [block = body.blocks[layer], visible = inputs.attention_mask, split,
                      cache = cache_layer(inputs, layer)](const Tensors& given) {
      return Tensors{block->forward(given, visible, cache, split)};
    };
    state.front() = (recomputes_blocks(inputs) ? recompute(run, state) : run(state)).front();
  }
  return body.norm(state.front());
}

std::string Gpt2::name_of_saved(const std::string& saved) const {
  // Skip the causal masks, which older files store as buffers. Files that were saved from GPT2Model
  // lack the "transformer." prefix, so add it.
  if (saved.ends_with(".attn.bias") || saved.ends_with(".crossattention.bias") ||
      saved.ends_with(".masked_bias"))
    return "";
  return saved.starts_with("transformer.") || saved.starts_with("lm_head.")
             ? saved
             : "transformer." + saved;
}

}  // namespace zeroshard::models
