#include "support/common.h"

namespace zeroshard::test {
namespace {

struct Adapted : nn::Module {
  Adapted() {
    for (const Tensor& frozen : {norm->weight, norm->bias, base->weight, base->bias})
      frozen.set_requires_grad(false);
  }
  Tensor block(const Tensor& input, bool nested) {
    const Tensor x = norm(input);
    const auto adapter = [this](const Tensor& given) {
      return torch::dropout(given, 0.3, true).mm(down).mm(up);
    };
    return torch::dropout(base(x) + (nested ? recompute(adapter, x) : adapter(x)), 0.2, true)
        .tanh();
  }

  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({7})));
  nn::Linear base = register_module("base", nn::Linear(7, 7));
  Tensor down = register_parameter("down", torch::randn({7, 2}));
  Tensor up = register_parameter("up", torch::randn({2, 7}));
};

RANKS_TEST(Recompute, FrozenWeightsAdaptersDropoutAndNestingGiveTheSameGradients, 1, 3) {
  const auto run = [](int stage, int depth) {
    const auto model = build([] { return std::make_shared<Adapted>(); });
    Engine engine(model, config_of(stage));
    torch::manual_seed(rank());
    Tensor x = data({5, 7}, rank());
    const auto block = [&](const Tensor& given) { return model->block(given, depth > 1); };
    for (int i = 0; i < 3; ++i) x = depth > 0 ? recompute(block, x) : block(x);
    engine.backward(x.square().sum());
    // The random values at the end show that recomputing leaves the generator's state unchanged.
    return torch::cat({engine.gradient(model->down).flatten(), engine.gradient(model->up).flatten(),
                       torch::rand({3}, device())});
  };
  for (const int stage : {0, 3}) {
    EXPECT_TRUE(close(run(stage, 1), run(stage, 0)));
    EXPECT_TRUE(close(run(stage, 2), run(stage, 0)));
  }
}

RANKS_TEST(Recompute, WorksWithNoEngineSeveralTensorsAndHooks, 1) {
  const Tensor w = data({3}, 0).requires_grad_();
  w.register_hook([](const Tensor& gradient) { return gradient * 2; });
  const Tensor x = data({3}, 1).requires_grad_();
  int calls = 0;
  const Tensors out = recompute(
      [&](const Tensors& in) {
        ++calls;
        return Tensors{in[0] * w * in[1], in[0].exp(), in[0].argmax()};
      },
      {x, data({3}, 2)});
  EXPECT_FALSE(out[2].requires_grad());
  out[0].sum().backward();
  EXPECT_EQ(calls, 2);
  EXPECT_TRUE(close(w.grad(), 2 * x * data({3}, 2)));
  EXPECT_TRUE(close(x.grad(), w * data({3}, 2)));
}

RANKS_TEST(Recompute, ACapturedActivationIsRefused, 1) {
  const Tensor activation = data({3}, 0).requires_grad_().sin();
  EXPECT_ERROR(recompute([&](const Tensor& x) { return x * activation; }, data({3}, 1)), "captures",
               "among the inputs");
}

}  // namespace
}  // namespace zeroshard::test
