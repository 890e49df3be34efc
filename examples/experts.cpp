// Trains a mixture of experts whose experts are divided among the ranks. Run the program with
// `zeroshard launch -n 2 zeroshard_experts`. The number of ranks must divide 8.

#include <iostream>
#include <string>

#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include <zeroshard/zeroshard.h>

namespace {

namespace zs = zeroshard;

constexpr int64_t kWidth = 16;
constexpr int64_t kExperts = 8;

struct Mixture : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& tokens) {
    const auto [weights, chosen] = router(tokens).softmax(1).topk(2);
    return experts(tokens, chosen, weights);
  }

  torch::nn::Linear router = register_module("router", torch::nn::Linear(kWidth, kExperts));
  zs::Experts experts = register_module("experts", zs::Experts(kExperts, kWidth, 4 * kWidth));
};

}  // namespace

int main() try {
  const auto config = zs::Config::from_json(
      R"({"optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
          "expert_parallel": {"enabled": true, "autoep_size": )" +
      std::to_string(zs::world_size()) + "}}");
  std::shared_ptr<Mixture> model;
  {
    const zs::ZeroInit scope(config);
    model = std::make_shared<Mixture>();
  }
  zs::Engine engine(model, config);

  torch::manual_seed(zs::rank());
  zs::StepResult result;
  for (int step = 1; step <= 150; ++step) {
    const torch::Tensor tokens = torch::randn({128, kWidth}, zs::device());
    engine.backward(torch::mse_loss(model->forward(tokens), tokens.abs()));
    result = engine.step();
    if (zs::rank() == 0 && step % 50 == 0) {
      std::cout << "Step " << step << ": loss " << result.loss << ", imbalance "
                << result.expert_imbalance.value_or(1) << '\n';
    }
  }
  return result.loss < 0.2 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
