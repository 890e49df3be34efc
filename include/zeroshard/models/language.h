#pragma once

#include <zeroshard/models/model.h>

namespace zeroshard::models {

/// The keys and values of the tokens so far. Start with an empty one. Its members are Internal.
struct KvCache {
  struct Layer {
    torch::Tensor keys;
    torch::Tensor values;
  };
  std::vector<Layer> layers;
  int64_t length = 0;
};

struct DecoderInputs {
  /// [batch, positions, width], for a model with cross-attention.
  torch::Tensor encoder_states;
  KvCache* cache = nullptr;
};

struct GenerateOptions {
  int64_t max_new_tokens = 100;
  /// Zero always picks the likeliest token.
  double temperature = 0;
  /// Zero means all.
  int64_t top_k = 0;
  uint64_t seed = 0;
  /// A sequence ends with any of these.
  std::vector<int64_t> stop_tokens;
  torch::Tensor encoder_states;
  /// The ranks that share the model. By default the whole job, if the model is sharded.
  std::optional<Mesh> mesh;
};

/// A model that predicts the next token. Token tensors are [batch, positions].
class ZEROSHARD_API LanguageModel : public Model {
 public:
  /// Logits, [batch, positions, vocabulary].
  torch::Tensor forward(const torch::Tensor& tokens, const DecoderInputs& inputs = {});
  /// The mean cross-entropy, where `targets[b][t]` should follow `tokens[b][t]` and -100 is
  /// skipped. It never holds more logits than the head has weights, and has no second derivative.
  torch::Tensor loss(const torch::Tensor& tokens, const torch::Tensor& targets,
                     const DecoderInputs& inputs = {});
  /// The new tokens of each prompt, through its stop token. Past `max_positions()` it keeps the
  /// latest half of the context. Collective if the model is sharded, but ranks may have different
  /// prompts and finish at different lengths, unless they are tensor-parallel with each other.
  std::vector<std::vector<int64_t>> generate(const torch::Tensor& prompts,
                                             const GenerateOptions& options = {});

  int64_t vocabulary_size() const { return vocabulary_; }
  int64_t width() const { return head_.size(1); }
  int64_t max_positions() const { return max_positions_; }

 protected:
  // Internal.
  using Model::Model;
  /// The last layer's output for tokens that start at `first_position`.
  virtual torch::Tensor hidden_states(const torch::Tensor& tokens, int64_t first_position,
                                      const DecoderInputs& inputs) = 0;
  /// Registers lm_head, as `embedding` itself if `tied`. It is split if the embedding is.
  void finish_building(const torch::Tensor& embedding, bool tied, double deviation,
                       int64_t max_positions);

 private:
  torch::Tensor decode(const torch::Tensor& tokens, const DecoderInputs& inputs);

  torch::Tensor logits(const torch::Tensor& hidden) const;

  torch::Tensor head_;
  Mesh head_mesh_ = Mesh::solo();  // The ranks among which the head is split.
  int64_t vocabulary_ = 0;
  int64_t max_positions_ = 0;
};

/// GPT2LMHeadModel, with cross-attention if the config has `add_cross_attention`.
class ZEROSHARD_API Gpt2 final : public LanguageModel {
 public:
  explicit Gpt2(const ModelConfig& config);
  std::string name_of_saved(const std::string& saved) const override;

 private:
  struct Body;
  torch::Tensor hidden_states(const torch::Tensor& tokens, int64_t first_position,
                              const DecoderInputs& inputs) override;

  std::shared_ptr<Body> body_;
};

/// LlamaForCausalLM.
class ZEROSHARD_API Llama final : public LanguageModel {
 public:
  explicit Llama(const ModelConfig& config);
  std::string name_of_saved(const std::string& saved) const override;
  /// Internal. RoPE's angles per position, in fp32 whatever the model's precision.
  torch::Tensor rotary_frequencies() const;

 private:
  struct Body;
  torch::Tensor hidden_states(const torch::Tensor& tokens, int64_t first_position,
                              const DecoderInputs& inputs) override;

  std::shared_ptr<Body> body_;
};

}  // namespace zeroshard::models
