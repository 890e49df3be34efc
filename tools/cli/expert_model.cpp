#include "expert_model.h"

#include <numeric>

#include "base/fail.h"

namespace zeroshard::cli {
namespace {

/// The families name the same size by different keys.
class SizeReader {
 public:
  explicit SizeReader(const models::ModelConfig& config)
      : root_(json::parse(config.json()).as_object()), origin_(config.origin()) {
    if (root_["text_config"].is_object()) root_ = json::object(root_["text_config"].get_object());
  }

  int64_t size(std::initializer_list<const char*> keys, int64_t fallback = 0) {
    for (const char* key : keys) {
      const json::value& value = root_[key];
      if (value.is_null()) continue;
      const auto number = value.try_to_number<int32_t>();
      if (!number || *number < 0 || *number > 1 << 20)
        fail(origin_, ": \"", key, "\" is ", value, ". Write a size from 0 to 2^20 there.");
      return *number;
    }
    return fallback;
  }

  int64_t required(std::initializer_list<const char*> keys) {
    if (const int64_t found = size(keys); found > 0) return found;
    fail(origin_, " has experts, but no \"", *keys.begin(), "\". Give the model's whole config.");
  }

  bool is(const char* key, const json::value& value) { return root_[key] == value; }
  bool lists(const char* key, int64_t value) {
    return root_[key].is_array() && std::ranges::count(root_[key].get_array(), value) > 0;
  }

 private:
  json::object root_;
  std::string origin_;
};

class ExpertCensus {
 public:
  ExpertCensus(SizeReader& sizes, const SettingFlags& flags, int64_t experts)
      : sizes_(sizes), flags_(flags) {
    census.experts = experts;
    census.experts_for_token = sizes.required({"num_experts_per_tok", "experts_per_token",
                                               "num_experts_per_token", "top_k_experts", "moe_k"});
    census.positions = sizes.size({"max_position_embeddings"}, 4096);
    const int64_t width = census.width = sizes.required({"hidden_size"});
    const Shape table{sizes.required({"vocab_size"}), width};
    const bool is_tied = sizes.is("tie_word_embeddings", true);
    if (!is_tied) add("embed_tokens", table);
    add("lm_head", table).is_head = true;
    census.parameters.back().is_tied = is_tied;
    add("norm.weight", {width});
    const int64_t layers = sizes.required({"num_hidden_layers"});
    if (layers > kMostLayers)
      fail("the model has ", layers, " layers. The limit is ", kMostLayers, ".");
    for (int64_t layer = 0; layer < layers; ++layer) {
      prefix_ = text("layers.", layer, ".");
      add("input_layernorm.weight", {width});
      add("post_attention_layernorm.weight", {width});
      sizes.size({"kv_lora_rank"}) > 0 ? add_latent_attention() : add_attention();
      const int64_t period = std::max<int64_t>(1, sizes.size({"decoder_sparse_step"}));
      const bool is_dense = layer < sizes.size({"first_k_dense_replace", "moe_layer_start_index",
                                                "num_dense_layers"}) ||
                            sizes.lists("mlp_only_layers", layer) || (layer + 1) % period != 0;
      is_dense ? add_mlp("mlp.", sizes.required({"intermediate_size"})) : add_experts();
    }
  }

  Census census;

 private:
  static constexpr int64_t kMostLayers = 4096;

  Census::Parameter& add(const std::string& name, const Shape& shape) {
    census.unsplit_elements += element_count(shape);
    return census.parameters.emplace_back(Census::Parameter{.name = prefix_ + name,
                                                            .shape = shape,
                                                            .numel = element_count(shape),
                                                            .is_trained = !flags_.lora_rank});
  }

  /// `shape` is that of a matrix, or of a stack.
  void add_linear(const std::string& layer, const Shape& shape, bool has_bias = false) {
    const bool is_stack = shape.size() == 3;
    const auto is_target = [&](const std::string& target) {
      return ("." + prefix_ + layer).ends_with("." + target);
    };
    const auto& targets = flags_.lora.targets;
    Census::Parameter& weight = add(is_stack ? layer : layer + ".weight", shape);
    weight.is_linear = true;
    weight.is_adapted =
        flags_.lora_rank && (targets.empty() ? !is_stack : std::ranges::any_of(targets, is_target));
    if (weight.is_adapted) {
      const int64_t inner = *flags_.lora_rank * (is_stack ? shape[0] : 1);
      for (const int64_t side : std::span(shape).last(2))
        census.parameters.push_back({"adapter", {inner, side}, inner * side});
    }
    if (has_bias) add(layer + ".bias", {shape.begin(), shape.end() - 1});
  }

  void add_attention() {
    const int64_t heads = sizes_.required({"num_attention_heads"});
    const int64_t head = sizes_.size({"head_dim"}, census.width / heads);
    const int64_t keys = sizes_.size({"num_key_value_heads"}, heads) * head;
    const bool has_bias = sizes_.is("attention_bias", true) || sizes_.is("model_type", "qwen2_moe");
    add_linear("self_attn.q_proj", {heads * head, census.width}, has_bias);
    add_linear("self_attn.k_proj", {keys, census.width}, has_bias);
    add_linear("self_attn.v_proj", {keys, census.width}, has_bias);
    add_linear("self_attn.o_proj", {census.width, heads * head}, has_bias && is_gpt_oss());
    if (is_gpt_oss()) add("self_attn.sinks", {heads});
    if (sizes_.is("model_type", "qwen3_moe") || sizes_.is("use_qk_norm", true))
      add("self_attn.qk_scales", {2 * head});
  }

  void add_latent_attention() {
    const int64_t heads = sizes_.required({"num_attention_heads"});
    const int64_t plain = sizes_.size({"qk_nope_head_dim"});
    const int64_t rotated = sizes_.size({"qk_rope_head_dim"});
    const int64_t values = sizes_.required({"v_head_dim"});
    const int64_t query_rank = sizes_.size({"q_lora_rank"});
    const int64_t key_rank = sizes_.size({"kv_lora_rank"});
    if (query_rank > 0) add_linear("self_attn.q_a_proj", {query_rank, census.width});
    add_linear(query_rank > 0 ? "self_attn.q_b_proj" : "self_attn.q_proj",
               {heads * (plain + rotated), query_rank > 0 ? query_rank : census.width});
    add_linear("self_attn.kv_a_proj_with_mqa", {key_rank + rotated, census.width});
    add_linear("self_attn.kv_b_proj", {heads * (plain + values), key_rank});
    add_linear("self_attn.o_proj", {census.width, heads * values});
    add("self_attn.latent_scales", {query_rank + key_rank});
  }

  void add_mlp(const std::string& module, int64_t inner) {
    add_linear(module + "gate_proj", {inner, census.width});
    add_linear(module + "up_proj", {inner, census.width});
    add_linear(module + "down_proj", {census.width, inner});
  }

  void add_experts() {
    const int64_t inner = sizes_.required({"moe_intermediate_size", "intermediate_size"});
    add("mlp.router", {census.experts, census.width + (is_gpt_oss() ? 1 : 0)});
    add_linear("mlp.experts.gate_up_proj", {census.experts, 2 * inner, census.width}, is_gpt_oss());
    add_linear("mlp.experts.down_proj", {census.experts, census.width, inner}, is_gpt_oss());
    const int64_t gated = sizes_.size({"shared_expert_intermediate_size"});
    const int64_t shared = gated + inner * sizes_.size({"n_shared_experts", "num_shared_experts",
                                                        "moe_num_shared_experts"});
    if (shared > 0) add_mlp("mlp.shared_experts.", shared);
    if (gated > 0) add("mlp.shared_expert_gate", {1, census.width});
  }

  bool is_gpt_oss() { return sizes_.is("model_type", "gpt_oss"); }

  SizeReader& sizes_;
  const SettingFlags& flags_;
  std::string prefix_;
};

}  // namespace

std::optional<Census> census_of_experts(const models::ModelConfig& config,
                                        const SettingFlags& flags) {
  SizeReader sizes(config);
  const int64_t experts =
      sizes.size({"n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"});
  if (experts < 2) return std::nullopt;
  return ExpertCensus(sizes, flags, experts).census;
}

int recommend_expert_size(const Census& census, const Setting& setting) {
  const int ranks = setting.data_ranks;
  const int64_t tokens = setting.plan.micro_batch.value_or(1) * setting.length;
  const auto elements_sent = [&](int degree) {
    const int holders = ranks / degree;
    double sent = 0;
    for (const Census::Parameter& each : census.parameters) {
      if (!each.is_expert_stack()) continue;
      // The weights are gathered in each pass, and their gradient is reduced once.
      const int times = (setting.recomputes ? 3 : 2) + (each.is_trained ? 1 : 0);
      const bool is_divided = each.numel % ranks == 0;
      sent += times * static_cast<double>(each.numel) *
              (is_divided ? (holders - 1.0) / ranks : (ranks - 1.0) / ranks);
      // Tokens go to the first stack and come back from the second, in each pass.
      sent += (setting.recomputes ? 3 : 2) * (degree - 1.0) / degree *
              static_cast<double>(tokens * census.experts_for_token * census.width);
    }
    return sent;
  };
  int best = 1;
  const auto common = static_cast<int>(std::gcd<int64_t>(ranks, census.experts));
  for (int degree = 2; degree <= common; ++degree) {
    if (common % degree == 0 && elements_sent(degree) < elements_sent(best)) best = degree;
  }
  return best;
}

}  // namespace zeroshard::cli
