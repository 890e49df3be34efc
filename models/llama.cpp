#include <numbers>

#include <zeroshard/recompute.h>

#include "base/fail.h"
#include "fused.h"
#include "layers.h"

namespace zeroshard::models {
namespace {

/// Returns the config with the RoPE settings stored in both forms. Versions 4 and 5 of
/// `transformers` use different keys for these settings and ignore each other's keys, so a saved
/// config needs both.
ModelConfig with_both_rope_forms(const ModelConfig& config) {
  const Fields in(config);
  // As in `transformers`, the older key replaces the newer one unless it is empty.
  const bool scales = in.has("rope_scaling") && in.root.at("rope_scaling") != json::object();
  const char* key = scales ? "rope_scaling" : "rope_parameters";
  const Fields given(in.has(key) ? in.section(key) : ModelConfig::from_json("{}"));
  const double theta = given.number("rope_theta", in.number("rope_theta", 10000));
  json::object rope = given.root;
  rope["rope_type"] = given.word("rope_type", given.word("type", "default"));
  rope.erase("rope_theta");
  const json::value scaling = rope["rope_type"] == "default" ? json::value() : json::value(rope);
  rope["rope_theta"] = theta;
  return config.with(
      json::serialize(json::object{{"model_type", "llama"},
                                   {"architectures", json::array{"LlamaForCausalLM"}},
                                   {"rope_theta", theta},
                                   {"rope_scaling", scaling},
                                   {"rope_parameters", rope}}));
}

Tensor frequencies_of(const Fields& in, int64_t head) {
  const Fields rope(in.section("rope_parameters"));
  for (const Fields* place : {&in, &rope}) {
    if (place->number("partial_rotary_factor", 1) != 1)
      place->refuse("partial_rotary_factor", "Llama rotates whole heads. Remove the key.");
  }
  const ZeroInit::Pause pause;
  Tensor base =
      1 / torch::pow(rope.number("rope_theta", 0), torch::arange(0, head, 2, torch::kFloat) / head);
  const std::string type = rope.word("rope_type", "");
  const double factor = rope.number("factor", 1);
  if (type == "default") return base;
  if (type == "linear") return base / factor;
  if (type != "llama3") rope.refuse("rope_type", "Use default, linear or llama3.");
  // Slow rotations are stretched by `factor`, fast ones are kept, and those between are blended.
  const double low = rope.number("low_freq_factor", 1);
  constexpr const char* kOriginal = "original_max_position_embeddings";
  const double context =
      in.number(kOriginal, rope.number(kOriginal, in.number("max_position_embeddings", 2048)));
  const Tensor turns = base * (context / (2 * std::numbers::pi));
  return torch::lerp(base / factor, base,
                     ((turns - low) / (rope.number("high_freq_factor", 4) - low)).clamp(0, 1));
}

struct RmsNorm : torch::nn::Module {
  RmsNorm(int64_t width, double epsilon)
      : weight(register_parameter("weight", torch::empty({width}))), epsilon(epsilon) {
    torch::nn::init::ones_(weight);
  }
  Tensor forward(const Tensor& x) const {
    return torch::rms_norm(x, weight.sizes(), weight, epsilon);
  }

  Tensor weight;
  double epsilon;
};

/// RMSNorm keeps two copies of its input in fp32, so it is tiled whenever the MLP is.
Tensor normalize(const std::shared_ptr<RmsNorm>& norm, const Tensor& x) {
  return per_token(LongSequences::of(norm->weight).tiled_mlp,
                   [norm](const Tensor& given) { return norm->forward(given); }, x, {norm.get()});
}

std::shared_ptr<RmsNorm> add_norm(torch::nn::Module& parent, const char* name, const Fields& in) {
  return parent.register_module(name, std::make_shared<RmsNorm>(in.size("hidden_size", 4096),
                                                                in.number("rms_norm_eps", 1e-6)));
}

int64_t head_size(const Fields& in) {
  const int64_t size = in.has("head_dim")
                           ? in.size("head_dim", 0)
                           : in.divide(in.size("hidden_size", 4096), "hidden_size",
                                       in.size("num_attention_heads", 32), "num_attention_heads");
  if (size % 2 != 0)
    in.refuse("head_dim", text("RoPE needs heads of an even size, and these have ", size, "."));
  return size;
}

struct LlamaLayer : torch::nn::Module {
  explicit LlamaLayer(const Fields& in)
      : head(head_size(in)),
        dropout(in.number("attention_dropout", 0, 1)),
        activate(activation(in, "hidden_act", "silu")) {
    const int64_t width = in.size("hidden_size", 4096);
    const int64_t inner = in.size("intermediate_size", 11008);
    const int64_t heads = head_count(in, "num_attention_heads", 32);
    const int64_t key_heads = head_count(in, "num_key_value_heads", heads);
    in.divide(heads, "num_attention_heads", key_heads, "num_key_value_heads");
    const double deviation = in.number("initializer_range", 0.02);
    const bool attention_bias = in.flag("attention_bias", false);
    const bool mlp_bias = in.flag("mlp_bias", false);

    const auto columns = [&](int64_t features, bool bias) {
      return ColumnParallelLinear(linear(width, features, deviation, bias));
    };
    const auto rows = [&](int64_t features, bool bias) {
      return RowParallelLinear(linear(features, width, deviation, bias));
    };
    torch::nn::Module& attention = add_level(*this, "self_attn");
    query = attention.register_module("q_proj", columns(heads * head, attention_bias));
    key = attention.register_module("k_proj", columns(key_heads * head, attention_bias));
    value = attention.register_module("v_proj", columns(key_heads * head, attention_bias));
    output = attention.register_module("o_proj", rows(heads * head, attention_bias));
    torch::nn::Module& mlp = add_level(*this, "mlp");
    gate = mlp.register_module("gate_proj", columns(inner, mlp_bias));
    up = mlp.register_module("up_proj", columns(inner, mlp_bias));
    down = mlp.register_module("down_proj", rows(inner, mlp_bias));
    attention_norm = add_norm(*this, "input_layernorm", in);
    mlp_norm = add_norm(*this, "post_attention_layernorm", in);
  }

  Tensor forward(const Tensor& input, const Tensor& cosine, const Tensor& sine,
                 const Tensor& visible, KvCache::Layer* cache, const SequenceSplit& split) {
    // If each row has its own positions, the tables cover all rows, one after another.
    const auto rotate = [&](const Tensor& x) {
      if (cosine.size(0) == x.size(1)) return rope(x, cosine, sine);
      return rope(x.flatten(0, 1).unsqueeze(0), cosine, sine).view_as(x);
    };
    const Tensor normed = copy_to_slices(normalize(attention_norm, input), mesh);
    const Tensor queries = split_heads(rotate(query(normed)), head);
    const Tensor keys = split_heads(rotate(key(normed)), head);
    const Attention attend{.causal = true,
                           .dropout = is_training() ? dropout : 0,
                           .cache = cache,
                           .mesh = &mesh,
                           .visible = visible,
                           .split = split};
    const Tensor x = input + output(attend(queries, keys, split_heads(value(normed), head)));
    const auto self = std::static_pointer_cast<LlamaLayer>(shared_from_this());
    return per_token(LongSequences::of(mlp_norm->weight).tiled_mlp,
                     [self](const Tensor& given) { return self->feed_forward(given); }, x,
                     {mlp_norm.get(), gate.get(), up.get(), down.get()});
  }

  Tensor feed_forward(const Tensor& x) {
    const Tensor normed = copy_to_slices(mlp_norm->forward(x), mesh);
    const Tensor gates = gate(normed);
    const Tensor ups = up(normed);
    return x + down(activate == silu ? swiglu(gates, ups) : activate(gates) * ups);
  }

  int64_t head;
  double dropout;
  Activation activate;
  Mesh mesh = ZeroInit::current_mesh();
  ColumnParallelLinear query{nullptr}, key{nullptr}, value{nullptr}, gate{nullptr}, up{nullptr};
  RowParallelLinear output{nullptr}, down{nullptr};
  std::shared_ptr<RmsNorm> attention_norm, mlp_norm;
};

}  // namespace

struct Llama::Body : torch::nn::Module {
  VocabParallelEmbedding tokens{nullptr};
  std::vector<std::shared_ptr<LlamaLayer>> layers;
  std::shared_ptr<RmsNorm> norm;
  Tensor frequencies;  // Not a buffer, so that it is never saved, loaded or cast.
};

Llama::Llama(const ModelConfig& config)
    : LanguageModel(with_both_rope_forms(config)),
      body_(register_module("model", std::make_shared<Body>())) {
  const Fields in(this->config());
  const double deviation = in.number("initializer_range", 0.02);
  const int64_t vocabulary = in.size("vocab_size", 32000);
  std::optional<int64_t> padding;
  if (in.has("pad_token_id") && in.root.at("pad_token_id") != -1) {
    padding =
        static_cast<int64_t>(in.number("pad_token_id", 0, static_cast<double>(vocabulary - 1)));
  }
  Body& body = *body_;
  body.frequencies = frequencies_of(in, head_size(in));
  const bool tied = in.flag("tie_word_embeddings", false);
  body.tokens = body.register_module(
      "embed_tokens",
      token_embedding(embedding(vocabulary, in.size("hidden_size", 4096), deviation, padding),
                      tied));
  torch::nn::Module& list = add_level(body, "layers");
  for (int64_t layer = 0; layer < in.size("num_hidden_layers", 32, Fields::kMostLayers); ++layer) {
    body.layers.push_back(list.register_module(text(layer), std::make_shared<LlamaLayer>(in)));
  }
  body.norm = add_norm(body, "norm", in);
  finish_building(body.tokens->weight, tied, deviation, in.size("max_position_embeddings", 2048));
}

Tensor Llama::rotary_frequencies() const { return body_->frequencies; }

Tensor Llama::hidden_states(const Tensor& tokens, int64_t first_position,
                            const DecoderInputs& inputs, const SequenceSplit& split) {
  if (inputs.encoder_states.defined())
    fail("Llama has no cross-attention. Use GPT-2 as a decoder.");
  Body& body = *body_;
  Tensor x = body.tokens(tokens);
  body.frequencies = body.frequencies.to(x.device());
  const Tensor positions =
      inputs.positions.defined()
          ? inputs.positions.flatten()
          : torch::arange(first_position, first_position + tokens.size(1), tokens.options());
  const Tensor angles =
      (positions.to(torch::kFloat).unsqueeze(1) * body.frequencies).to(torch::kFloat);
  const Tensor cosine = angles.cos();
  const Tensor sine = angles.sin();
  for (size_t i = 0; i < body.layers.size(); ++i) {
    const auto run = [layer = body.layers[i], cache = cache_layer(inputs, i), cosine, sine, split,
                      visible = inputs.attention_mask](const Tensor& given) {
      return layer->forward(given, cosine, sine, visible, cache, split);
    };
    x = recomputes_blocks(inputs) ? recompute(run, x) : run(x);
  }
  return normalize(body.norm, x);
}

std::string Llama::name_of_saved(const std::string& saved) const {
  if (saved.ends_with("rotary_emb.inv_freq")) return "";
  return saved.starts_with("model.") || saved.starts_with("lm_head.") ? saved : "model." + saved;
}

}  // namespace zeroshard::models
