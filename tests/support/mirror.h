#pragma once

#include "support/stack.h"

namespace zeroshard::test {

/// A sharded model with its engine, beside an unsharded twin with LibTorch's own SGD. Unlike
/// `expect_twin`, it leaves the training loop to the test.
template <typename Model = Stack>
struct Mirror {
  explicit Mirror(
      int stage, const std::string& keys = "", uint64_t seed = 1,
      const std::function<void(Model&)>& prepare = [](Model&) {})
      : config(config_of(stage, R"("gradient_clipping": 0,)" + kSgd + keys, kSmallBuckets)),
        model(build([] { return std::make_shared<Model>(); }, config, {}, seed)) {
    twin->to(device());
    assign(twin, whole(model));
    for (Model* each : {model.get(), twin.get()}) prepare(*each);
    engine.emplace(model, config);
  }

  /// Gives the twin the gradient of `share` times the mean of all ranks' losses.
  void twin_backward(const std::function<Tensor(int rank)>& loss, double share = 1) const {
    for (int other = 0; other < world_size(); ++other)
      (loss(other) * (share / world_size())).backward();
  }
  void twin_step() {
    sgd.step();
    sgd.zero_grad();
  }
  /// Runs one backward pass on both models.
  void backward(const std::function<Tensor(Model&, int rank)>& loss, double share = 1) {
    engine->backward(loss(*model, rank()));
    twin_backward([&](int other) { return loss(*twin, other); }, share);
  }
  testing::AssertionResult agree() { return close(engine->state_dict(), whole(twin)); }

  Config config;
  std::shared_ptr<Model> model;
  std::shared_ptr<Model> twin = std::make_shared<Model>();
  torch::optim::SGD sgd{twin->parameters(),
                        torch::optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.01)};
  std::optional<Engine> engine;
};

/// The loss of all four layers on a batch that depends on `step` and the rank.
inline std::function<Tensor(Stack&, int)> stack_loss(int step) {
  return [step](Stack& stack, int rank) { return stack.loss({step, 0, rank}, {0, 1, 2, 3}); };
}

inline std::string micro_batches(int count) {
  return text(R"("train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": )", count,
              ",");
}

}  // namespace zeroshard::test
