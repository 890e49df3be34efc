#include <sys/mman.h>

#include "support/stack.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Init, AdoptingAPlainTensorLeavesTheCallersMemoryAlone, 3) {
  const Tensor shared = torch::full({7}, 1.0 + rank());
  const Tensor other_view = shared.view({7});
  void* mapped = ::mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::vector<float> array(7, static_cast<float>(rank()));
  const auto model = bag([&](Bag& m) {
    m.add("shared", shared.detach());
    m.add("read-only", torch::from_blob(mapped, {7}));
    m.add("array", torch::from_blob(array.data(), {7}));
  });
  shard(model);
  EXPECT_TRUE(same((*model)["shared"], torch::ones({7})));
  EXPECT_TRUE(same((*model)["array"], torch::zeros({7})));
  EXPECT_TRUE(same(other_view, torch::full({7}, 1.0 + rank())));
  EXPECT_THAT(array, testing::Each(rank()));
}

RANKS_TEST(Init, InputsAndActivationsInAnOpenScopeStayTheRanksOwn, 3) {
  const ZeroInit scope;
  const auto stack = make_stack();
  for (const Tensor& parameter : stack->layers[0]->parameters()) parameter.set_requires_grad(false);
  Engine engine(stack, Config());
  const Tensor input = (torch::ones({3, 5}, device()) * rank()).requires_grad_();
  const Tensor activation = (stack->layers[0](input.detach()) * 2).requires_grad_();
  const Tensor unrelated = torch::zeros({2});
  engine.backward(stack->run(input + activation, {1, 2}).sum());
  EXPECT_TRUE(same(input, torch::full({3, 5}, 1.0 * rank())));
  EXPECT_FALSE(agreed(activation));
  EXPECT_FALSE(agreed(input.grad()));
  EXPECT_TRUE(info(nn::Linear(5, 7)->weight).has_value());
}

TEST(Init, AnInputThatWasTakenForAParameterIsAnError) {
  const auto ended = run_ranks(2, [] {
    const ZeroInit scope;
    const auto stack = make_stack();
    const Tensor input = data({3, 5}, rank()).clone().requires_grad_();
    Engine engine(stack, Config());
    engine.backward(stack->run(input, {0}).sum());
    engine.step();
  });
  EXPECT_NE(ended[0].code, 0);
  EXPECT_TRUE(has_all(ended[1].output, {"[3, 5]", "taken for a parameter", "Pause"}));
}

}  // namespace
}  // namespace zeroshard::test
