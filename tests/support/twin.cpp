#include "support/twin.h"

#include <set>

#include "device/streams.h"

namespace zeroshard::test {

Net::Net()
    : embed(register_module("embed", nn::Embedding(nn::EmbeddingOptions(11, 5).padding_idx(3)))),
      up(register_module("up", nn::Linear(5, 13))),
      down(register_module("down", nn::Linear(13, 5))),
      norm(register_module("norm", nn::LayerNorm(nn::LayerNormOptions({5})))) {
  head = register_module("out", std::make_shared<nn::Module>())
             ->register_parameter("weight", embed->weight);
  gain = register_parameter("gain", torch::full({}, 0.5));
}

Tensor Net::loss(Turn turn, double dropout) {
  const Tensor tokens = (data({2, 6}, turn.seed()).abs() * 100).to(torch::kLong) % 11;
  Tensor x = embed(tokens[0]);
  x = norm(x + down(torch::dropout(torch::tanh(up(x)), dropout, is_training()))) * gain;
  return torch::cross_entropy_loss(torch::linear(x, head).to(torch::kFloat), tokens[1]);
}

std::vector<double> train(Engine& engine, Net& net, int steps, double dropout) {
  std::vector<double> losses;
  for (int i = 0; i < steps; ++i) {
    const Tensor loss =
        net.loss({static_cast<int>(engine.steps()), 0, engine.mesh().data_rank()}, dropout);
    engine.backward(loss);
    engine.step();
    losses.push_back(loss.item<double>());
  }
  return losses;
}

namespace {

class Twin {
 public:
  Twin(nn::Module& model, const StateDict& start, const TwinOptions& options)
      : model_(model), options_(options) {
    model.to(device());
    assign(model, start);
    std::set<const void*> seen;
    for (const Tensor& parameter : model.parameters()) {
      if (!seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
      parameters_.push_back(parameter);
      masters_.push_back(parameter.detach().to(torch::kFloat, false, true));
      parameter.set_data(parameter.detach().to(options.dtype));
    }
    using namespace torch::optim;  // NOLINT(google-build-using-namespace)
    if (options.optimizer) {
      optimizer_ = options.optimizer(masters_);
    } else if (options.sgd) {
      optimizer_ =
          std::make_unique<SGD>(masters_, SGDOptions(0.1).momentum(0.9).weight_decay(0.01));
    } else {
      optimizer_ =
          std::make_unique<AdamW>(masters_, AdamWOptions(0.01).eps(1e-6).weight_decay(0.1));
    }
  }

  void accumulate(const Tensor& loss, double loss_scale, double share) {
    (loss.to(torch::kFloat) * loss_scale).backward();
    for (size_t i = 0; i < masters_.size(); ++i) {
      const Tensor gradient = std::exchange(parameters_[i].mutable_grad(), {});
      if (!gradient.defined()) continue;
      // A layer that ran on another stream has allocated its gradient there.
      if (gradient.is_cuda() && !gradient.is_sparse())
        gradient.record_stream(current_stream(device()));
      const Tensor part = gradient.to_dense().to(torch::kFloat) * (share / loss_scale);
      masters_[i].mutable_grad() = masters_[i].grad().defined() ? masters_[i].grad() + part : part;
    }
  }

  double step() {
    const double norm =
        nn::utils::clip_grad_norm_(masters_, options_.clipping > 0 ? options_.clipping : 1e30);
    optimizer_->step();
    optimizer_->zero_grad();
    for (size_t i = 0; i < masters_.size(); ++i) {
      parameters_[i].detach().copy_(masters_[i]);
      // Pure 16-bit training computes each update in fp32 too, but keeps only the rounded result.
      if (!options_.masters) masters_[i].copy_(parameters_[i].detach());
    }
    return norm;
  }

  StateDict weights() const {
    StateDict state;
    for (const auto& item : model_.named_parameters()) {
      const auto found = std::ranges::find_if(
          parameters_, [&](const Tensor& p) { return p.is_same(item.value()); });
      state.insert(item.key(), masters_[found - parameters_.begin()]);
    }
    return state;
  }

 private:
  nn::Module& model_;
  const TwinOptions& options_;
  std::vector<Tensor> parameters_;
  std::vector<Tensor> masters_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace

void expect_same_training(Engine& engine, nn::Module& model, nn::Module& twin_model,
                          const Loss& loss, const TwinOptions& options) {
  const StateDict start = engine.state_dict();
  Twin twin(twin_model, start, options);
  const bool exact = options.dtype == torch::kFloat;
  const auto accumulation = static_cast<int>(engine.accumulation_steps());
  const int ranks = engine.mesh().data_size();
  for (int step = 0; step < options.steps; ++step) {
    // Without fp32 master weights, one different rounding moves a weight by a whole 16-bit step.
    // The twin therefore computes its gradients at the engine's weights, but keeps its own updates.
    if (!options.masters) assign(twin_model, engine.state_dict());
    StepResult result;
    for (int micro = 0; micro < accumulation; ++micro) {
      engine.backward(loss(model, {step, micro, engine.mesh().data_rank()}));
      EXPECT_EQ(engine.stats().gathered_bytes, 0);
      result = engine.step();
      ASSERT_EQ(result.applied, micro + 1 == accumulation) << "step " << step;
      for (int rank = 0; rank < ranks; ++rank) {
        twin.accumulate(loss(twin_model, {step, micro, rank}), result.loss_scale / accumulation,
                        1.0 / (ranks * accumulation));
      }
    }
    const double norm = twin.step();
    EXPECT_NEAR(result.gradient_norm, norm, norm * (exact ? 1e-4 : 1e-2)) << "step " << step;
  }

  const StateDict trained = engine.state_dict();
  double gap = 0;
  double moved = 0;
  for (const auto& item : twin.weights()) {
    const Tensor expected = whole(item.value()).to(torch::kFloat);
    if (exact) {
      EXPECT_TRUE(close(trained[item.key()], expected)) << item.key();
    }
    gap += (whole(trained[item.key()]) - expected).square().sum().item<double>();
    moved += (whole(start[item.key()]) - expected).square().sum().item<double>();
  }
  // In 16 bits one different rounding spreads to other weights. So compare the total error with the
  // total distance that training moved the weights.
  EXPECT_GT(moved, 0);
  EXPECT_LE(std::sqrt(gap), std::sqrt(moved) * (options.masters ? 0.02 : 0.1));
}

}  // namespace zeroshard::test
