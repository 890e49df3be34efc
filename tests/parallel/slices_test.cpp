#include "support/common.h"
#include "support/language.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(TensorParallel, DropoutIsSharedOnCopiesAndPrivateOnSlices, 2) {
  const Mesh mesh({2});
  const auto run = [&](bool recomputes,
                       const std::function<void(Engine&, LanguageModel&)>& before) {
    const auto model = build_on(mesh, odd_model(false, 0.3));
    model->set_activation_checkpointing(recomputes);
    torch::manual_seed(rank());
    Engine engine(model, config_of(3, kAdamW));
    before(engine, *model);
    EXPECT_TRUE(agreed(model->forward(words(0))));
    EXPECT_FALSE(same(model->forward(words(0)), model->forward(words(0))));
    train_language(engine, *model, 2);
    return engine.state_dict();
  };
  const StateDict expected = run(false, [](Engine& engine, LanguageModel& model) {
    train_language(engine, model, 2);
    engine.save_checkpoint(scratch() / "run");
  });
  EXPECT_TRUE(close(
      run(true, [](Engine& engine, LanguageModel& model) { train_language(engine, model, 2); }),
      expected));
  EXPECT_TRUE(same(
      run(false, [](Engine& engine, LanguageModel&) { engine.load_checkpoint(scratch() / "run"); }),
      expected));

  const auto mask = [] { return torch::dropout(torch::ones({256}, device()), 0.5, true); };
  const auto own_mask = [&] {
    const SliceRandomness own(mesh);
    return mask();
  };
  EXPECT_FALSE(agreed(own_mask()));
  EXPECT_FALSE(same(own_mask(), own_mask()));
  EXPECT_TRUE(agreed(mask()));
}

RANKS_TEST(TensorParallel, ASharedCopyIsSummedOnceWhateverItGoesThrough, 2) {
  const Mesh mesh({2});
  const auto layer =
      build([] { return ColumnParallelLinear(nn::Linear(5, 7)); }, Config(), {.mesh = mesh});
  const auto apply = [&](const Tensor& x) { return layer.ptr()->forward(x); };
  const auto copy = [&](const Tensor& x) { return copy_to_slices(x, mesh); };
  const auto gradient_with = [&](const std::function<Tensor(const Tensor&)>& forward) {
    const Tensor x = data({3, 5}, 0).requires_grad_();
    join_slices(forward(x), 7, mesh).square().sum().backward();
    return x.grad();
  };
  const Tensor expected = gradient_with(apply);
  const std::vector<std::function<Tensor(const Tensor&)>> ways{
      [&](const Tensor& x) { return apply(copy(x).view({15}).view({3, 5})); },
      [&](const Tensor& x) { return apply(copy(x).to(torch::kDouble).to(torch::kFloat)); },
      [&](const Tensor& x) { return recompute(apply, copy(x)); },
      [&](const Tensor& x) { return apply(recompute(copy, x)); }};
  for (const auto& way : ways) EXPECT_TRUE(close(gradient_with(way), expected));
  EXPECT_ERROR(gradient_with([&](const Tensor& x) { return apply(copy(x) + x); }), "summed twice");
}

}  // namespace
}  // namespace zeroshard::test
