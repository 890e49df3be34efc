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

}  // namespace
}  // namespace zeroshard::test
