// Combines a ViT and a GPT-2 under nested ZeroInit scopes, and trains them to caption synthetic
// images. Run the program with `zeroshard launch -n 2 zeroshard_caption`. It stops when the model
// captions all held-out images correctly.

#include <iostream>
#include <random>

#include <torch/utils.h>

#include <zeroshard/models.h>
#include <zeroshard/zeroshard.h>

namespace {

namespace zs = zeroshard;
namespace models = zs::models;

constexpr int64_t kSide = 16;
constexpr int64_t kEnd = 0;
const std::vector<std::string> kWords{".",      "red",  "green", "blue", "square",
                                      "column", "beam", "left",  "right"};

struct Batch {
  torch::Tensor images;
  torch::Tensor captions;
};

/// Returns `count` noisy images with one coloured shape each, and captions such as "red beam left
/// ."
Batch draw(int64_t count, std::mt19937& random) {
  const auto pick = [&](int64_t choices) { return static_cast<int64_t>(random() % choices); };
  Batch batch{torch::rand({count, 3, kSide, kSide}) * 0.1, torch::empty({count, 4}, torch::kLong)};
  for (int64_t i = 0; i < count; ++i) {
    const int64_t colour = pick(3);
    const int64_t shape = pick(3);
    const int64_t side = pick(2);
    const int64_t height = std::array{6, 14, 2}.at(shape);
    const int64_t width = std::array{6, 2, 8}.at(shape);
    const int64_t top = pick(kSide - height + 1);
    const int64_t left = side * kSide / 2 + pick(kSide / 2 - width + 1);
    batch.images[i][colour].narrow(0, top, height).narrow(1, left, width).fill_(1);
    batch.captions[i] = torch::tensor({1 + colour, 4 + shape, 7 + side, kEnd});
  }
  return batch;
}

std::shared_ptr<models::VisionEncoderDecoder> build(const zs::Config& config) {
  const auto encoder_config =
      models::ModelConfig::preset("vit-tiny")
          .with(
              R"({"image_size": 16, "patch_size": 8, "num_hidden_layers": 1, "initializer_range": 0.1})");
  const auto decoder_config =
      models::ModelConfig::preset("gpt2-tiny")
          .with(
              R"({"vocab_size": 9, "n_embd": 32, "n_head": 4, "n_layer": 1, "add_cross_attention": true, "initializer_range": 0.1})");
  const zs::ZeroInit scope(config);
  // Passing `.config` makes the encoder and the decoder each open a scope nested inside this one.
  const auto encoder =
      models::as<models::Vit>(models::from_config(encoder_config, {.config = config}));
  const auto decoder =
      models::as<models::Gpt2>(models::from_config(decoder_config, {.config = config}));
  return std::make_shared<models::VisionEncoderDecoder>(encoder, decoder, kEnd, kEnd);
}

}  // namespace

int main() try {
  const auto config = zs::Config::from_json(
      R"({"zero_optimization": {"stage": 3}, "optimizer": {"type": "AdamW", "params": {"lr": 2e-3}}})");
  torch::manual_seed(0);
  const auto model = build(config);
  zs::Engine engine(model, config);

  std::mt19937 random(zs::rank());
  const Batch held_out = draw(32, random);
  for (int step = 1; step <= 3000; ++step) {
    const Batch batch = draw(16, random);
    engine.backward(model->weighted_loss(batch.images, batch.captions));
    engine.step();
    if (step % 50 != 0) continue;

    const auto captions =
        model->generate(held_out.images, {.max_new_tokens = 4, .stop_tokens = {kEnd}});
    double right = 0;
    for (int64_t i = 0; i < std::ssize(captions); ++i)
      right += torch::tensor(captions[i]).equal(held_out.captions[i]) ? 1 : 0;
    const auto share = engine.mesh().mean(torch::tensor(right / 32)).item<double>();
    if (zs::rank() == 0) {
      std::cout << "Step " << step << ": " << 100 * share
                << "% of held-out captions are right. The first is:";
      for (const int64_t word : captions.front()) std::cout << ' ' << kWords[word];
      std::cout << '\n' << std::flush;
    }
    if (share == 1) return 0;
  }
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
