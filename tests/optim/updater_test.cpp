#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Engine, OptimizerVariantsMatchLibTorchs, 3) {
  using namespace torch::optim;  // NOLINT(google-build-using-namespace)
  const auto expect = [](const std::string& json, const auto& make) {
    SCOPED_TRACE(json);
    expect_twin(make_net, net_loss,
                config_of(2, R"("gradient_clipping": 0, "optimizer": )" + json + ","),
                {.clipping = 0, .optimizer = make});
  };
  expect(
      R"({"type": "adam", "params": {"lr": 0.01, "eps": 1e-6, "betas": [0.8, 0.9], "weight_decay": 0.1}})",
      [](const auto& p) {
        return std::make_unique<AdamW>(
            p, AdamWOptions(0.01).eps(1e-6).betas({0.8, 0.9}).weight_decay(0.1));
      });
  expect(
      R"({"type": "Adam", "params": {"lr": 0.01, "eps": 1e-6, "weight_decay": 0.1, "adam_w_mode": false}})",
      [](const auto& p) {
        return std::make_unique<Adam>(p, AdamOptions(0.01).eps(1e-6).weight_decay(0.1));
      });
  expect(R"({"type": "SGD", "params": {"lr": 0.1}})",
         [](const auto& p) { return std::make_unique<SGD>(p, 0.1); });
  expect(R"({"type": "SGD", "params": {"lr": 0.1, "momentum": 0.8, "dampening": 0.3}})",
         [](const auto& p) {
           return std::make_unique<SGD>(p, SGDOptions(0.1).momentum(0.8).dampening(0.3));
         });
  expect(R"({"type": "SGD", "params": {"lr": 0.1, "momentum": 0.8, "nesterov": true}})",
         [](const auto& p) {
           return std::make_unique<SGD>(p, SGDOptions(0.1).momentum(0.8).nesterov(true));
         });
}

RANKS_TEST(Engine, AnyElementWiseOptimizerPlugsIn, 1, 3) {
  using torch::optim::RMSprop;
  const auto rms = [](const std::vector<Tensor>& p) {
    return std::make_unique<RMSprop>(p,
                                     torch::optim::RMSpropOptions(0.001).eps(1e-4).momentum(0.5));
  };
  for (const std::string& offload : kOffloads) {
    expect_twin(make_net, net_loss, config_of(3, "", offload), {.optimizer = rms},
                {.optimizer = [&](const ParameterGroup& group) { return rms(group.parameters); }});
  }
}

}  // namespace
}  // namespace zeroshard::test
