#pragma once

#include <zeroshard/long_sequences.h>
#include <zeroshard/loss.h>
#include <zeroshard/models/model.h>

namespace zeroshard::models {

/// Caches the attention keys and values of the tokens processed so far. Start each sequence with a
/// default-constructed cache. Its members are Internal.
struct KvCache {
  struct Layer {
    torch::Tensor keys;
    torch::Tensor values;
  };
  std::vector<Layer> layers;
  int64_t length = 0;
};

struct DecoderInputs {
  /// The encoder's output, of shape [batch, positions, width], for a model with cross-attention.
  torch::Tensor encoder_states;
  /// If not null, the tokens continue the sequence in this cache, and are added to the cache.
  KvCache* cache = nullptr;
  /// Zero for each padding token, to which no other token attends. The shape is [batch, positions],
  /// where the positions include those in the cache.
  torch::Tensor attention_mask;
  /// Each token's place in its sequence, like `position_ids` in transformers. The shape is that of
  /// the tokens, or [1, positions]. Without a mask or a cache, a row may pack several sequences: a
  /// new one begins wherever the position does not grow by one, and attends only to itself.
  torch::Tensor positions;
};

struct GenerateOptions {
  int64_t max_new_tokens = 100;
  /// The sampling temperature. With zero, the most likely token is always chosen.
  double temperature = 0;
  /// Samples only from this many of the most likely tokens. With zero, all tokens are candidates.
  int64_t top_k = 0;
  uint64_t seed = 0;
  /// A sequence ends as soon as one of these tokens is generated.
  std::vector<int64_t> stop_tokens;
  torch::Tensor encoder_states;
};

/// A model that predicts the next token. Token tensors are [batch, positions].
class ZEROSHARD_API LanguageModel : public Model {
 public:
  /// Returns logits of shape [batch, positions, vocabulary].
  torch::Tensor forward(const torch::Tensor& tokens, const DecoderInputs& inputs = {});
  /// Returns the mean cross-entropy, where `targets[b][t]` is the token that should follow
  /// `tokens[b][t]`. Targets of -100 are ignored, and the loss is 0 if all are. The result has no
  /// second derivative.
  ///
  /// The logits are computed in pieces. The number kept for backward is at most the number of
  /// elements in the output layer's weight, or 2^24 if that is larger. The rest are recomputed.
  /// With "zeroshard.tiled_loss" in the config, none are kept.
  torch::Tensor loss(const torch::Tensor& tokens, const torch::Tensor& targets,
                     const DecoderInputs& inputs = {});
  /// Returns `loss`, with the number of targets that are not ignored as its weight. Counting them
  /// waits for the GPU unless `targets` is on the CPU.
  WeightedLoss weighted_loss(const torch::Tensor& tokens, const torch::Tensor& targets,
                             const DecoderInputs& inputs = {});
  /// Returns the tokens generated for each prompt, up to and including the stop token. Whenever the
  /// context grows past `max_positions()`, only its latest half is kept. Ranks may have different
  /// prompts and finish at different lengths, unless they are in the same tensor-parallel group.
  std::vector<std::vector<int64_t>> generate(const torch::Tensor& prompts,
                                             const GenerateOptions& options = {});
  /// The same for prompts that may have different lengths.
  std::vector<std::vector<int64_t>> generate(const std::vector<std::vector<int64_t>>& prompts,
                                             const GenerateOptions& options = {});

  int64_t vocabulary_size() const { return vocabulary_; }
  int64_t width() const { return head_.size(1); }
  int64_t max_positions() const { return max_positions_; }

 protected:
  // Internal.
  using Model::Model;
  /// Returns the last layer's output for `tokens`, the first of which is at `first_position` in the
  /// sequence. The mask in `inputs`, if any, says which keys each query sees: [batch, 1, queries,
  /// keys]. The tokens and their positions are this rank's part under `split`, and the mask is
  /// whole.
  virtual torch::Tensor hidden_states(const torch::Tensor& tokens, int64_t first_position,
                                      const DecoderInputs& inputs, const SequenceSplit& split) = 0;
  LongSequences long_sequences() const { return LongSequences::of(head_); }
  /// Whether each block runs under `recompute`.
  bool recomputes_blocks(const DecoderInputs& inputs) const {
    return (recomputes() || long_sequences().offload_activations) && inputs.cache == nullptr;
  }
  /// Registers the output layer `lm_head`, whose weight is `embedding` itself if `tied`. If tensor
  /// parallelism splits the embedding, the output layer is split too.
  void finish_building(const torch::Tensor& embedding, bool tied, double deviation,
                       int64_t max_positions);

 private:
  /// Checks the shape of `tokens`, calls `hidden_states`, and advances the cache's length. If
  /// `split` is not null, the ranks may divide the positions, and it receives their division.
  torch::Tensor decode(const torch::Tensor& tokens, const DecoderInputs& inputs,
                       SequenceSplit* split = nullptr);

  /// `mask` is undefined unless the prompts are padded on the left.
  std::vector<std::vector<int64_t>> generate_padded(const torch::Tensor& prompts,
                                                    torch::Tensor mask,
                                                    const GenerateOptions& options);

  torch::Tensor logits(const torch::Tensor& hidden) const;

  torch::Tensor head_;
  bool tied_ = false;
  Mesh head_mesh_ = Mesh::solo();  // The ranks among which the head is split.
  int64_t vocabulary_ = 0;
  int64_t max_positions_ = 0;
};

/// Implements Hugging Face's GPT2LMHeadModel. The model has cross-attention if the config sets
/// `add_cross_attention`.
class ZEROSHARD_API Gpt2 final : public LanguageModel {
 public:
  explicit Gpt2(const ModelConfig& config);
  std::string name_of_saved(const std::string& saved) const override;

 private:
  struct Body;
  torch::Tensor hidden_states(const torch::Tensor& tokens, int64_t first_position,
                              const DecoderInputs& inputs, const SequenceSplit& split) override;

  std::shared_ptr<Body> body_;
};

/// Implements Hugging Face's LlamaForCausalLM.
class ZEROSHARD_API Llama final : public LanguageModel {
 public:
  explicit Llama(const ModelConfig& config);
  std::string name_of_saved(const std::string& saved) const override;
  /// Internal. Returns the rotary embedding's frequencies, in radians per position. They are in
  /// fp32 regardless of the model's precision.
  torch::Tensor rotary_frequencies() const;

 private:
  struct Body;
  torch::Tensor hidden_states(const torch::Tensor& tokens, int64_t first_position,
                              const DecoderInputs& inputs, const SequenceSplit& split) override;

  std::shared_ptr<Body> body_;
};

}  // namespace zeroshard::models
