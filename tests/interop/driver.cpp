// Runs what the Python tests ask for, and writes tensors for them to compare.
//   train CONFIG FOLDER    20 steps of a small network, from FOLDER/{start,batches}.safetensors
//   reload CHECKPOINT OUT  that network's weights, through an engine
//   model FOLDER OUT       logits and gradients of a Hugging Face model on OUT/inputs.safetensors

#include <fstream>
#include <iostream>

#include <torch/nn.h>

#include <zeroshard/models.h>
#include <zeroshard/zeroshard.h>

#include "formats/safetensors.h"

namespace {

namespace zs = zeroshard;
namespace models = zs::models;
namespace nn = torch::nn;
using std::filesystem::path;
using torch::Tensor;

std::map<std::string, Tensor> read_tensors(const path& file) {
  std::map<std::string, Tensor> tensors;
  for (const zs::StoredTensor& stored : zs::read_safetensors(file)) {
    stored.read_into(tensors[stored.name] = torch::empty(stored.shape, stored.dtype));
  }
  return tensors;
}

void write_tensors(const std::map<std::string, Tensor>& tensors, const path& file) {
  if (zs::rank() != 0) return;
  nn::Module holder;
  for (const auto& [name, tensor] : tensors) holder.register_buffer(name, tensor);
  zs::save_weights(holder, file, "", {.dtype = torch::kDouble});
}

nn::Sequential network(const zs::Config& config) {
  const zs::ZeroInit scope(config);
  return nn::Sequential(nn::Linear(7, 13), nn::Tanh(), nn::Linear(13, 11), nn::Tanh(),
                        nn::Linear(11, 3));
}

void reload(const path& checkpoint, const path& folder) {
  const nn::Sequential model = network(zs::Config());
  zs::Engine engine(model, zs::Config());
  engine.load_checkpoint(checkpoint, {.weights_only = true});
  zs::save_weights(model, folder / "reloaded.safetensors");
}

void train(const zs::Config& config, const path& folder) {
  nn::Sequential model = network(config);
  zs::load_weights(model, folder / "start.safetensors");
  model[2]->parameters()[1].set_requires_grad(false);
  zs::Engine engine(model, config);
  auto batches = read_tensors(folder / "batches.safetensors");
  std::vector<double> record;
  for (int64_t i = 0; i < batches["x"].size(0); ++i) {
    const Tensor loss =
        torch::mse_loss(model->forward(batches["x"][i][zs::rank()]), batches["y"][i][zs::rank()]);
    engine.backward(loss);
    const zs::StepResult result = engine.step();
    if (result.applied)
      record.insert(record.end(),
                    {loss.item<double>(), result.learning_rate, result.gradient_norm});
  }
  engine.save_checkpoint(folder / "ours",
                         {.user_state = R"({"epoch": 2, "notes": [0.5, null, true, "é"]})"});
  write_tensors({{"record", torch::tensor(record, torch::kDouble).view({-1, 3})}},
                folder / "record.safetensors");
}

void run_model(const path& source, const path& folder) {
  const auto model = models::from_pretrained(source, {.build = {.config = zs::Config()}});
  model->eval();
  zs::Engine engine(model,
                    zs::Config::from_json(
                        R"({"zero_optimization": {"stage": 3}, "optimizer": {"type": "SGD"}})"));
  auto inputs = read_tensors(folder / "inputs.safetensors");
  std::map<std::string, Tensor> results;
  Tensor loss;
  if (const auto pair = std::dynamic_pointer_cast<models::VisionEncoderDecoder>(model)) {
    results["logits"] = pair->forward(inputs["images"], inputs["tokens"]).detach();
    loss = pair->loss(inputs["images"], inputs["labels"]);
  } else if (const auto classifier = std::dynamic_pointer_cast<models::VitClassifier>(model)) {
    const Tensor logits = classifier->forward(inputs["images"]);
    results["logits"] = logits.detach();
    loss = torch::cross_entropy_loss(logits, inputs["labels"]);
  } else {
    const auto language = models::as<models::LanguageModel>(model);
    const models::DecoderInputs more{.attention_mask = inputs["mask"],
                                     .positions = inputs["positions"]};
    results["logits"] = language->forward(inputs["tokens"], more).detach();
    if (inputs["mask"].defined()) results["logits"] *= inputs["mask"].unsqueeze(2);
    loss = language->loss(inputs["tokens"], inputs["labels"], more);
  }
  engine.backward(loss);
  write_tensors(results, folder / "logits.safetensors");
  // The gradients go out in place of the weights, so that transformers maps their names itself.
  zs::StateDict gradients;
  for (const auto& item : model->named_parameters())
    gradients.insert(item.key(), engine.gradient(item.value()));
  engine.load_state_dict(gradients);
  models::save_pretrained(*model, folder / "gradients");
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.at(0) == "train") train(zs::Config::from_file(words.at(1)), words.at(2));
  if (words.at(0) == "reload") reload(words.at(1), words.at(2));
  if (words.at(0) == "model") run_model(words.at(1), words.at(2));
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
