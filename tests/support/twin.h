#pragma once

#include "support/common.h"

namespace zeroshard::test {

/// Which micro-batch a loss is for.
struct Turn {
  int step = 0;
  int micro = 0;
  int rank = 0;

  int64_t seed() const { return 1000 * step + 10 * micro + rank; }
};

/// A small model with odd shapes, a padded embedding that is tied to the head, a layer norm and a
/// scalar parameter.
struct Net : nn::Module {
  Net();
  Tensor loss(Turn turn, double dropout = 0);

  nn::Embedding embed{nullptr};
  nn::Linear up{nullptr}, down{nullptr};
  nn::LayerNorm norm{nullptr};
  Tensor head, gain;
};
inline std::shared_ptr<Net> make_net() { return std::make_shared<Net>(); }

/// Runs steps of one micro-batch each, and returns the losses.
std::vector<double> train(Engine& engine, Net& net, int steps, double dropout = 0);

/// Runs one step. If `overflow` is true, rank 1 has an infinite gradient in it.
inline StepResult step_with(Engine& engine, Net& net, bool overflow) {
  engine.backward(net.loss({}) +
                  net.up->bias[12].to(torch::kFloat) * (overflow && rank() == 1 ? INFINITY : 0));
  return engine.step();
}

struct TwinOptions {
  int steps = 4;
  bool sgd = false;  // The twin's optimizer matches kSgd if true, and kAdamW if false.
  torch::ScalarType dtype = torch::kFloat;
  bool masters = true;
  double clipping = 1;
  std::function<std::unique_ptr<torch::optim::Optimizer>(std::vector<Tensor>)> optimizer;
};

using Loss = std::function<Tensor(nn::Module&, Turn)>;

/// Trains `model` with `engine`, and the unsharded `twin` with plain LibTorch. Both start from the
/// same weights, and `twin` runs every rank's micro-batch in turn. Expects the same gradient norms
/// and the same final weights.
void expect_same_training(Engine& engine, nn::Module& model, nn::Module& twin, const Loss& loss,
                          const TwinOptions& options);

/// Calls expect_same_training on two models from `make`: one built under ZeroInit, and an unsharded
/// twin.
template <typename Make, typename TypedLoss>
void expect_twin(const Make& make, const TypedLoss& loss, const Config& config,
                 const TwinOptions& options = {}, const EngineOptions& engine_options = {}) {
  const auto model = build(make, config);
  Engine engine(model, config, engine_options);
  const auto twin = make();
  using Model = std::remove_reference_t<decltype(*model)>;
  expect_same_training(
      engine, *model, *twin,
      [&](nn::Module& module, Turn turn) { return loss(dynamic_cast<Model&>(module), turn); },
      options);
}

inline Tensor net_loss(Net& net, Turn turn) { return net.loss(turn); }

}  // namespace zeroshard::test
