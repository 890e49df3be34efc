// Builds a stock torch::nn model as shards, trains it, saves it and merges the checkpoint.

#include <iostream>

#include <torch/nn.h>

#include <zeroshard/zeroshard.h>

namespace nn = torch::nn;
namespace zs = zeroshard;

int main() try {
  const auto config = zs::Config::from_json(R"({
    "zero_optimization": {"stage": 3},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}}
  })");
  nn::Sequential model{nullptr};
  {
    const zs::ZeroInit scope(config);
    model = nn::Sequential(nn::Linear(3, 65), nn::Tanh(), nn::Linear(65, 3));
  }
  zs::Engine engine(model, config);

  torch::manual_seed(engine.mesh().data_rank());  // Each rank draws batches of its own.
  double loss = 0;
  while (engine.steps() < 300) {
    const torch::Tensor x = torch::randn({32, 3}, engine.device());
    engine.backward(torch::mse_loss(model->forward(x), x.sin()));
    loss = engine.step().loss;
  }
  engine.save_checkpoint("out");
  if (zs::rank() == 0) {
    zs::consolidate("out", "model.safetensors");
    std::cout << "Wrote model.safetensors, with a loss of " << loss << '\n';
  }
  return loss < 0.05 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
