#pragma once

#include <torch/nn/modules/linear.h>

#include <zeroshard/models/language.h>

namespace zeroshard::models {

/// ViTModel. Images are [batch, channels, height, width].
class ZEROSHARD_API Vit final : public Model {
 public:
  explicit Vit(const ModelConfig& config, bool with_pooler = true);

  /// The last hidden states, [batch, 1 + patches, width].
  torch::Tensor forward(const torch::Tensor& images);
  torch::Tensor pool(const torch::Tensor& hidden_states);
  int64_t width() const;
  std::string name_of_saved(const std::string& saved) const override;

 private:
  struct Parts;
  std::shared_ptr<Parts> parts_;
};

/// ViTForImageClassification.
class ZEROSHARD_API VitClassifier final : public Model {
 public:
  explicit VitClassifier(const ModelConfig& config);

  /// Logits, [batch, labels].
  torch::Tensor forward(const torch::Tensor& images);
  void set_activation_checkpointing(bool enabled) override;
  std::string name_of_saved(const std::string& saved) const override;

 private:
  std::shared_ptr<Vit> vit_;
  torch::nn::Linear classifier_{nullptr};
};

struct ComposeOptions {
  /// For the parent's scope, which the two children's nest in.
  BuildOptions build;
  PretrainedOptions encoder;
  PretrainedOptions decoder;
  /// By default the decoder's `bos_token_id` and `eos_token_id`.
  std::optional<int64_t> start_token;
  std::optional<int64_t> pad_token;
};

/// VisionEncoderDecoderModel: a ViT, and a GPT-2 that attends to it.
class ZEROSHARD_API VisionEncoderDecoder final : public Model {
 public:
  VisionEncoderDecoder(std::shared_ptr<Vit> encoder, std::shared_ptr<Gpt2> decoder,
                       std::optional<int64_t> start_token = std::nullopt,
                       std::optional<int64_t> pad_token = std::nullopt);
  /// Loads each half from its own source. Cross-attention that the decoder's lacks starts fresh.
  static std::shared_ptr<VisionEncoderDecoder> from_pretrained(const std::filesystem::path& encoder,
                                                               const std::filesystem::path& decoder,
                                                               const ComposeOptions& options = {});

  /// Logits for the token after each of `tokens`.
  torch::Tensor forward(const torch::Tensor& images, const torch::Tensor& tokens);
  /// The decoder reads the start token and then `labels`, in which -100 is skipped.
  torch::Tensor loss(const torch::Tensor& images, const torch::Tensor& labels);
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
