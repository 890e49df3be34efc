#pragma once

#include <torch/nn/modules/linear.h>

#include <zeroshard/models/language.h>

namespace zeroshard::models {

/// Implements Hugging Face's ViTModel. Images have the shape [batch, channels, height, width].
class ZEROSHARD_API Vit final : public Model {
 public:
  explicit Vit(const ModelConfig& config, bool with_pooler = true);

  /// Returns the last hidden states, of shape [batch, 1 + patches, width].
  torch::Tensor forward(const torch::Tensor& images);
  /// Applies the pooler to the class token of the hidden states that `forward` returned. Throws if
  /// the model was built without a pooler.
  torch::Tensor pool(const torch::Tensor& hidden_states);
  int64_t width() const;
  std::string name_of_saved(const std::string& saved) const override;

 private:
  struct Parts;
  std::shared_ptr<Parts> parts_;
};

/// Implements Hugging Face's ViTForImageClassification.
class ZEROSHARD_API VitClassifier final : public Model {
 public:
  explicit VitClassifier(const ModelConfig& config);

  /// Returns logits of shape [batch, labels].
  torch::Tensor forward(const torch::Tensor& images);
  void set_activation_checkpointing(bool enabled) override;
  std::string name_of_saved(const std::string& saved) const override;

 private:
  std::shared_ptr<Vit> vit_;
  torch::nn::Linear classifier_{nullptr};
};

struct ComposeOptions {
  /// Options for the scope in which the combined model is built. The scopes of the encoder and the
  /// decoder nest inside that scope.
  BuildOptions build;
  PretrainedOptions encoder;
  PretrainedOptions decoder;
  /// The token that starts every sequence, and the padding token. The defaults are the decoder's
  /// `bos_token_id` and `eos_token_id` respectively.
  std::optional<int64_t> start_token;
  std::optional<int64_t> pad_token;
};

/// Implements Hugging Face's VisionEncoderDecoderModel, with a ViT as the encoder and a GPT-2 that
/// attends to the ViT's output as the decoder.
class ZEROSHARD_API VisionEncoderDecoder final : public Model {
 public:
  VisionEncoderDecoder(std::shared_ptr<Vit> encoder, std::shared_ptr<Gpt2> decoder,
                       std::optional<int64_t> start_token = std::nullopt,
                       std::optional<int64_t> pad_token = std::nullopt);
  /// Loads the encoder and the decoder from separate sources. If the decoder's source has no
  /// cross-attention weights, those weights are initialized randomly.
  static std::shared_ptr<VisionEncoderDecoder> from_pretrained(const std::filesystem::path& encoder,
                                                               const std::filesystem::path& decoder,
                                                               const ComposeOptions& options = {});

  /// Returns the logits of the next token at each position of `tokens`.
  torch::Tensor forward(const torch::Tensor& images, const torch::Tensor& tokens);
  /// Returns the mean cross-entropy of predicting `labels`. The decoder's input is the start token
  /// followed by all labels but the last. Labels of -100 are ignored.
  torch::Tensor loss(const torch::Tensor& images, const torch::Tensor& labels);
  /// Returns `loss`, with the number of labels that are not ignored as its weight.
  WeightedLoss weighted_loss(const torch::Tensor& images, const torch::Tensor& labels);
  std::vector<std::vector<int64_t>> generate(const torch::Tensor& images,
                                             GenerateOptions options = {});

  const std::shared_ptr<Vit>& encoder() const { return encoder_; }
  const std::shared_ptr<Gpt2>& decoder() const { return decoder_; }
  void set_activation_checkpointing(bool enabled) override;
  std::string name_of_saved(const std::string& saved) const override;

 private:
  torch::Tensor encode(const torch::Tensor& images);
  int64_t token(const char* key) const;

  std::shared_ptr<Vit> encoder_;
  std::shared_ptr<Gpt2> decoder_;
  torch::nn::Linear projection_{nullptr};
};

}  // namespace zeroshard::models
