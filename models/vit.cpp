#include <zeroshard/models/vision.h>
#include <zeroshard/recompute.h>

#include "base/fail.h"
#include "device/upload.h"
#include "layers.h"

namespace zeroshard::models {
namespace {

struct VitLayer : torch::nn::Module {
  explicit VitLayer(const Fields& in)
      : dropout(in.number("hidden_dropout_prob", 0, 1)),
        attention_dropout(in.number("attention_probs_dropout_prob", 0, 1)),
        activate(activation(in, "hidden_act", "gelu")) {
    const int64_t width = in.size("hidden_size", 768);
    const int64_t inner = in.size("intermediate_size", 3072);
    const double deviation = in.number("initializer_range", 0.02);
    const bool bias = in.flag("qkv_bias", true);
    head =
        in.divide(width, "hidden_size", in.size("num_attention_heads", 12), "num_attention_heads");

    torch::nn::Module& attention = add_level(*this, "attention");
    torch::nn::Module& projections = add_level(attention, "attention");
    query = projections.register_module("query", linear(width, width, deviation, bias));
    key = projections.register_module("key", linear(width, width, deviation, bias));
    value = projections.register_module("value", linear(width, width, deviation, bias));
    output =
        add_level(attention, "output").register_module("dense", linear(width, width, deviation));
    up = add_level(*this, "intermediate").register_module("dense", linear(width, inner, deviation));
    down = add_level(*this, "output").register_module("dense", linear(inner, width, deviation));
    before =
        register_module("layernorm_before", layer_norm(width, in.number("layer_norm_eps", 1e-12)));
    after =
        register_module("layernorm_after", layer_norm(width, in.number("layer_norm_eps", 1e-12)));
  }

  Tensor forward(const Tensor& input) {
    const Tensor normed = before(input);
    const Tensor queries = split_heads(query(normed), head);
    const Tensor keys = split_heads(key(normed), head);
    const Attention attend{.dropout = is_training() ? attention_dropout : 0};
    const Tensor attended = output(attend(queries, keys, split_heads(value(normed), head)));
    const Tensor x = input + torch::dropout(attended, dropout, is_training());
    return x + torch::dropout(down(activate(up(after(x)))), dropout, is_training());
  }

  int64_t head = 0;
  double dropout, attention_dropout;
  Activation activate;
  torch::nn::Linear query{nullptr}, key{nullptr}, value{nullptr}, output{nullptr}, up{nullptr},
      down{nullptr};
  torch::nn::LayerNorm before{nullptr}, after{nullptr};
};

int64_t label_count(const Fields& in) {
  const json::value* names = in.root.if_contains("id2label");
  return in.size("num_labels",
                 names != nullptr && names->is_object() ? std::ssize(names->get_object()) : 2);
}

// Returns the config of a classifier, with generic label names if `id2label` is missing or has the
// wrong length. `transformers` takes the number of labels from `id2label`, so the old names must be
// replaced when `num_labels` changes.
ModelConfig classifier_config(const ModelConfig& config) {
  const Fields in(config);
  json::object changes{{"model_type", "vit"},
                       {"architectures", json::array{"ViTForImageClassification"}}};
  const json::value* names = in.root.if_contains("id2label");
  if (names == nullptr || !names->is_object() ||
      std::ssize(names->get_object()) != label_count(in)) {
    json::object by_id;
    json::object by_name;
    for (int64_t label = 0; label < label_count(in); ++label) {
      by_id[text(label)] = text("LABEL_", label);
      by_name[text("LABEL_", label)] = label;
    }
    changes["id2label"] = by_id;
    changes["label2id"] = by_name;
  }
  return config.with(json::serialize(changes));
}

}  // namespace

struct Vit::Parts {
  std::vector<int64_t> image_shape;
  double dropout = 0;
  Tensor class_token, positions;
  torch::nn::Conv2d patches{nullptr};
  std::vector<std::shared_ptr<VitLayer>> layers;
  torch::nn::LayerNorm norm{nullptr};
  torch::nn::Linear pooler{nullptr};
};

Vit::Vit(const ModelConfig& config, bool with_pooler)
    : Model(config.with(R"({"model_type": "vit", "architectures": ["ViTModel"]})")),
      parts_(std::make_shared<Parts>()) {
  const Fields in(config);
  const int64_t width = in.size("hidden_size", 768);
  const int64_t image = in.size("image_size", 224, 1 << 14);
  const int64_t patch = in.size("patch_size", 16, image);
  const int64_t channels = in.size("num_channels", 3);
  // Hugging Face truncates this normal distribution at -2 and 2. With the default deviation that is
  // 100 standard deviations, so an untruncated distribution is equivalent.
  const double deviation = in.number("initializer_range", 0.02);
  Parts& parts = *parts_;
  parts.image_shape = {channels, image, image};
  parts.dropout = in.number("hidden_dropout_prob", 0, 1);

  torch::nn::Module& embeddings = add_level(*this, "embeddings");
  parts.class_token = embeddings.register_parameter("cls_token", torch::empty({1, 1, width}));
  parts.positions = embeddings.register_parameter(
      "position_embeddings", torch::empty({1, 1 + (image / patch) * (image / patch), width}));
  parts.patches =
      add_level(embeddings, "patch_embeddings")
          .register_module(
              "projection",
              torch::nn::Conv2d(torch::nn::Conv2dOptions(channels, width, patch).stride(patch)));
  for (const Tensor& weight : {parts.class_token, parts.positions, parts.patches->weight}) {
    torch::nn::init::normal_(weight, 0, deviation);
  }
  torch::nn::init::zeros_(parts.patches->bias);
  torch::nn::Module& list = add_level(add_level(*this, "encoder"), "layer");
  for (int64_t layer = 0; layer < in.size("num_hidden_layers", 12, Fields::kMostLayers); ++layer) {
    parts.layers.push_back(list.register_module(text(layer), std::make_shared<VitLayer>(in)));
  }
  parts.norm = register_module("layernorm", layer_norm(width, in.number("layer_norm_eps", 1e-12)));
  if (with_pooler) {
    parts.pooler = add_level(*this, "pooler")
                       .register_module(
                           "dense", linear(width, in.size("pooler_output_size", width), deviation));
  }
}

int64_t Vit::width() const { return parts_->class_token.size(2); }

Tensor Vit::forward(const Tensor& images) {
  Parts& parts = *parts_;
  if (images.dim() != 4 || images.sizes().slice(1) != parts.image_shape) {
    fail("the model takes a batch of images of shape ", at::IntArrayRef(parts.image_shape),
         ", but got ", images.sizes(), ". Resize them.");
  }
  const Tensor& weight = parts.patches->weight;
  Tensor x = parts.patches(upload(images, weight.device(), weight.scalar_type()))
                 .flatten(2)
                 .transpose(1, 2);
  x = torch::cat({parts.class_token.expand({x.size(0), -1, -1}), x}, 1) + parts.positions;
  x = torch::dropout(x, parts.dropout, is_training());
  for (const auto& layer : parts.layers) {
    const auto run = [layer](const Tensor& given) { return layer->forward(given); };
    x = recomputes() ? recompute(run, x) : run(x);
  }
  return parts.norm(x);
}

Tensor Vit::pool(const Tensor& hidden_states) {
  if (!parts_->pooler)
    fail("this ViT was built without a pooler. Take position 0 of its hidden states.");
  return parts_->pooler(hidden_states.select(1, 0)).tanh();
}

std::string Vit::name_of_saved(const std::string& saved) const {
  return saved.starts_with("vit.") ? saved.substr(4) : saved;
}

VitClassifier::VitClassifier(const ModelConfig& config)
    : Model(classifier_config(config)),
      vit_(register_module("vit", std::make_shared<Vit>(config, false))) {
  const Fields in(config);
  classifier_ = register_module(
      "classifier", linear(vit_->width(), label_count(in), in.number("initializer_range", 0.02)));
}

Tensor VitClassifier::forward(const Tensor& images) {
  return classifier_(vit_->forward(images).select(1, 0));
}

void VitClassifier::set_activation_checkpointing(bool enabled) {
  vit_->set_activation_checkpointing(enabled);
}

std::string VitClassifier::name_of_saved(const std::string& saved) const {
  return saved.starts_with("vit.") || saved.starts_with("classifier.") ? saved : "vit." + saved;
}

}  // namespace zeroshard::models
