#pragma once

#include <zeroshard/models.h>

#include "support/twin.h"

namespace zeroshard::test {

using models::LanguageModel;
using models::ModelConfig;

/// A model whose vocabulary and inner sizes do not split evenly, and whose heads split over 2, 3 or
/// 4 ranks.
inline ModelConfig odd_model(bool llama, double dropout = 0) {
  if (llama) {
    return ModelConfig::from_json(R"({"model_type": "llama", "vocab_size": 31, "hidden_size": 48,
        "intermediate_size": 13, "num_hidden_layers": 1, "num_attention_heads": 24, "num_key_value_heads": 12,
        "attention_bias": true, "pad_token_id": 20, "initializer_range": 0.2})");
  }
  return ModelConfig::from_json(
      text(R"({"model_type": "gpt2", "vocab_size": 31, "n_positions": 7, "n_embd": 24,
      "n_inner": 13, "n_layer": 2, "n_head": 12, "initializer_range": 0.2, "attn_pdrop": )",
           dropout, R"(, "embd_pdrop": )", dropout, R"(, "resid_pdrop": )", dropout, "}"));
}

inline std::shared_ptr<LanguageModel> build_on(const Mesh& mesh, const ModelConfig& model,
                                               const Config& config = Config(), uint64_t seed = 1) {
  return models::as<LanguageModel>(
      build([&] { return models::from_config(model); }, config, {.mesh = mesh}, seed));
}

inline Tensor words(int64_t seed) { return (data({2, 6}, seed).abs() * 100).to(torch::kLong) % 31; }

inline Tensor language_loss(nn::Module& model, Turn turn) {
  const Tensor tokens = words(turn.seed());
  return dynamic_cast<LanguageModel&>(model).loss(tokens, tokens.roll(1, 1));
}

inline std::vector<double> train_language(Engine& engine, LanguageModel& model, int steps) {
  std::vector<double> all;
  for (int i = 0; i < steps; ++i) {
    engine.backward(
        language_loss(model, {static_cast<int>(engine.steps()), 0, engine.mesh().data_rank()}));
    all.push_back(engine.step().loss);
  }
  return all;
}

}  // namespace zeroshard::test
