#include <torch/csrc/autograd/custom_function.h>

#include "support/stack.h"

namespace zeroshard::test {
namespace {

/// A product that takes the weight's pointer in both passes, as a kernel would.
struct PointerProduct : torch::autograd::Function<PointerProduct> {
  static Tensor through_pointer(const Tensor& weight) {
    return torch::from_blob(weight.data_ptr(), weight.sizes(),
                            weight.options().requires_grad(false));
  }
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        const Tensor& weight) {
    context->save_for_backward({x, weight});
    return x.mm(through_pointer(weight).t());
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    return {gradients[0].mm(through_pointer(saved[1])), gradients[0].t().mm(saved[0])};
  }
};

RANKS_TEST(HoldWeights, LetsAKernelTakePointersInBothPasses, 3) {
  const auto loss = [](Stack& stack, Turn turn) {
    Tensor x = data({3, 5}, turn.seed());
    for (const nn::Linear& layer : stack.layers) {
      const HoldWeights held(layer);
      x = (PointerProduct::apply(x, layer->weight) + layer->bias).tanh();
    }
    return x.square().mean();
  };
  expect_twin(make_stack, loss, config_of(3, kAdamW, kSmallBuckets));
}

RANKS_TEST(HoldWeights, TheErrorForAPointerNamesTheParameterAndTheRemedy, 2) {
  const auto stack = build(make_stack);
  const Engine engine(stack, Config());
  EXPECT_ERROR(stack->layers[2]->weight.data_ptr(), "layer2.weight", "zs::HoldWeights",
               "zs.hold_weights");
}

}  // namespace
}  // namespace zeroshard::test
