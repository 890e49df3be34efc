#include <zeroshard/models/vision.h>

#include "base/fail.h"
#include "layers.h"

namespace zeroshard::models {
namespace {

ModelConfig composed_config(const Vit& encoder, const Gpt2& decoder, std::optional<int64_t> start,
                            std::optional<int64_t> pad) {
  Fields text_side(decoder.config());
  if (!text_side.flag("add_cross_attention", false)) {
    text_side.refuse("add_cross_attention",
                     "Set it to true, so that the decoder can see the image.");
  }
  const auto token = [&](std::optional<int64_t> given, const char* key) {
    return given                          ? json::value(*given)
           : text_side.root.contains(key) ? text_side.root[key]
                                          : json::value();
  };
  text_side.root["is_decoder"] = true;
  return ModelConfig::from_json(
      json::serialize(json::object{{"model_type", "vision-encoder-decoder"},
                                   {"architectures", json::array{"VisionEncoderDecoderModel"}},
                                   {"is_encoder_decoder", true},
                                   {"tie_word_embeddings", false},
                                   {"decoder_start_token_id", token(start, "bos_token_id")},
                                   {"pad_token_id", token(pad, "eos_token_id")},
                                   {"encoder", Fields(encoder.config()).root},
                                   {"decoder", text_side.root}}));
}

}  // namespace

VisionEncoderDecoder::VisionEncoderDecoder(std::shared_ptr<Vit> encoder,
                                           std::shared_ptr<Gpt2> decoder,
                                           std::optional<int64_t> start_token,
                                           std::optional<int64_t> pad_token)
    : Model(composed_config(*encoder, *decoder, start_token, pad_token)),
      encoder_(register_module("encoder", std::move(encoder))),
      decoder_(register_module("decoder", std::move(decoder))) {
  if (encoder_->width() != decoder_->width()) {
    projection_ =
        register_module("enc_to_dec_proj", torch::nn::Linear(encoder_->width(), decoder_->width()));
  }
}

int64_t VisionEncoderDecoder::token(const char* key) const {
  const Fields in(config());
  if (!in.has(key)) in.refuse(key, "Set it, or give that token when you compose the model.");
  return static_cast<int64_t>(
      in.number(key, 0, static_cast<double>(decoder_->vocabulary_size() - 1)));
}

Tensor VisionEncoderDecoder::encode(const Tensor& images) {
  const Tensor states = encoder_->forward(images);
  return projection_ ? projection_(states.to(projection_->weight.scalar_type())) : states;
}

Tensor VisionEncoderDecoder::forward(const Tensor& images, const Tensor& tokens) {
  return decoder_->forward(tokens, {encode(images)});
}

Tensor VisionEncoderDecoder::loss(const Tensor& images, const Tensor& labels) {
  const int64_t start = token("decoder_start_token_id");
  const Tensor shifted = torch::constant_pad_nd(labels.slice(1, 0, -1), {1, 0}, start);
  const int64_t pad = Fields(config()).has("pad_token_id") ? token("pad_token_id") : start;
  return decoder_->loss(shifted.masked_fill(shifted == -100, pad), labels, {encode(images)});
}

WeightedLoss VisionEncoderDecoder::weighted_loss(const Tensor& images, const Tensor& labels) {
  const double count = count_labels(labels);
  return {loss(images, labels), count};
}

std::vector<std::vector<int64_t>> VisionEncoderDecoder::generate(const Tensor& images,
                                                                 GenerateOptions options) {
  const torch::NoGradGuard no_grad;
  const EvaluationMode evaluation(*encoder_);
  options.encoder_states = encode(images);
  return decoder_->generate(torch::full({images.size(0), 1}, token("decoder_start_token_id")),
                            options);
}

void VisionEncoderDecoder::set_activation_checkpointing(bool enabled) {
  encoder_->set_activation_checkpointing(enabled);
  decoder_->set_activation_checkpointing(enabled);
}

std::string VisionEncoderDecoder::name_of_saved(const std::string& saved) const {
  const std::string prefix = "decoder.";
  if (!saved.starts_with(prefix)) return saved;
  const std::string name = decoder_->name_of_saved(saved.substr(prefix.size()));
  return name.empty() ? name : prefix + name;
}

}  // namespace zeroshard::models
