#pragma once

// The names that the manual's code takes for granted. It is compiled, and never linked.

#include <torch/nn.h>
#include <torch/optim.h>

#include <zeroshard/models.h>
#include <zeroshard/zeroshard.h>

namespace zs = zeroshard;
namespace models = zs::models;

struct MyModel : torch::nn::Module {
  torch::Tensor forward(torch::Tensor input, torch::Tensor labels = {});
  torch::Tensor weight;
};
using Body = MyModel;
using Head = MyModel;
struct Batch {
  torch::Tensor input, labels;
};

extern zs::Config config, bf16_config;
extern zs::Engine engine;
extern std::shared_ptr<MyModel> model, experts;
extern std::vector<Batch> batches;
extern std::vector<torch::Tensor> biases;
extern torch::Tensor x, tokens, next_tokens, images;
