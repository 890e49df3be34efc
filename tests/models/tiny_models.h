#pragma once

#include <zeroshard/models.h>

#include "support/common.h"

namespace zeroshard::test {

using namespace models;  // NOLINT(google-build-using-namespace)

inline ModelConfig tiny_vit() {
  return ModelConfig::from_json(
      R"({"model_type": "vit", "image_size": 8, "patch_size": 4, "num_hidden_layers": 1,
      "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 16, "initializer_range": 0.2})");
}
inline ModelConfig tiny_gpt2() {
  return ModelConfig::from_json(
      R"({"model_type": "gpt2", "vocab_size": 32, "n_positions": 16, "n_embd": 8, "n_layer": 1,
      "n_head": 2, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "bos_token_id": 1, "initializer_range": 0.3})");
}
inline ModelConfig tiny_llama() {
  return ModelConfig::from_json(
      R"({"model_type": "llama", "vocab_size": 31, "hidden_size": 24, "intermediate_size": 13,
      "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 16, "initializer_range": 0.3})");
}
inline ModelConfig classifier(int labels) {
  return tiny_vit().with(
      text(R"({"architectures": ["ViTForImageClassification"], "num_labels": )", labels, "}"));
}
inline const BuildOptions kSharded{.config = Config()};

inline Tensor tokens(int64_t length, int64_t seed) {
  return (data({2, length}, seed).abs() * 100).to(torch::kLong) % 31;
}

/// Builds an unsharded model, saves it from rank 0 under `name`, and returns it.
template <typename Make>
auto saved(const Make& make, const std::string& name) {
  torch::manual_seed(7);
  auto model = make();
  Mesh().any(true);
  if (rank() == 0) save_pretrained(*model, scratch() / name);
  Mesh().any(true);
  model->to(device());
  return model;
}
inline std::shared_ptr<Model> saved(const ModelConfig& config, const std::string& name) {
  return saved([&] { return from_config(config); }, name);
}

}  // namespace zeroshard::test
