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

/// Odd shapes, a padded embedding that is tied to the head, a norm and a scalar.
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

struct TwinOptions {
  int steps = 4;
  bool sgd = false;  // The twin's optimizer mirrors kSgd, or else kAdamW.
  torch::ScalarType dtype = torch::kFloat;
  bool masters = true;
  double clipping = 1;
  std::function<std::unique_ptr<torch::optim::Optimizer>(std::vector<Tensor>)> optimizer;
};

using Loss = std::function<Tensor(nn::Module&, Turn)>;

/// Trains `engine`, and beside it `twin` with plain LibTorch, from the same weights and on each
/// rank's micro-batch in turn. Expects the same gradient norms and the same final weights.
void expect_same_training(Engine& engine, nn::Module& model, nn::Module& twin, const Loss& loss,
                          const TwinOptions& options);

/// The same for a model that `make` builds, under ZeroInit and again without.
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
