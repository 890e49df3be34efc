#include "support/twin.h"

namespace zeroshard::test {
namespace {

/// SGD whose step is first passed through `change`.
struct ChangedSgd final : torch::optim::SGD {
  ChangedSgd(const Tensors& weights, Tensor (*change)(const Tensor&))
      : SGD(weights, 0.1), change(change) {}
  Tensor step(LossClosure closure) override {
    Tensor& gradient = param_groups().front().params().front().mutable_grad();
    gradient = change(gradient);
    return SGD::step(closure);
  }
  Tensor (*change)(const Tensor&);
};

RANKS_TEST(Optimizer, OneThatIsNotElementWiseIsRefused, 2) {
  const auto net = build(make_net);
  const auto error_with = [&](Tensor (*change)(const Tensor&)) {
    const auto make = [=](const ParameterGroup& group) {
      return std::make_unique<ChangedSgd>(group.parameters, change);
    };
    return error_of([&] { Engine(net, Config(), {.optimizer = make}); });
  };
  EXPECT_TRUE(has_all(error_with([](const Tensor& g) { return g / g.norm(); }), {"independently"}));
  EXPECT_TRUE(has_all(error_with([](const Tensor& g) { return g * g.dim(); }), {"independently"}));
  EXPECT_EQ(error_with([](const Tensor& g) { return g.sign() + torch::randn_like(g); }), "");
}

}  // namespace
}  // namespace zeroshard::test
