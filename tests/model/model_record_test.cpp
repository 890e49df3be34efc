#include "support/stack.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(ModelChanges, EveryCallNamesAParameterThatChangedUnderTheEngine, 2) {
  const std::vector<std::pair<std::string, std::function<void(Stack&)>>> changes{
      {"adapter was added", [](Stack& m) { m.register_parameter("adapter", torch::ones({3})); }},
      {"layer3.weight was replaced",
       [](Stack& m) { m.replace_module("layer3", nn::Linear(5, 8)); }},
      {"layer3.weight was removed", [](Stack& m) { m.unregister_module("layer3"); }},
      {"layer3.weight was reshaped", [](Stack& m) { m.layers[3]->weight.t_(); }},
      {"layer3.bias was reshaped", [](Stack& m) { m.layers[3]->bias.unsqueeze_(0); }},
      {"spectrum is complex",
       [](Stack& m) { m.register_parameter("spectrum", torch::ones({3}, torch::kComplexFloat)); }}};
  for (const int stage : {1, 3}) {
    for (const auto& [words, change] : changes) {
      const auto model = build(make_stack);
      Engine engine(model, config_of(stage));
      const fs::path saved = engine.save_checkpoint(scratch() / "run");
      const StateDict state = engine.state_dict();
      {
        const torch::NoGradGuard no_grad;
        change(*model);
      }
      EXPECT_ERROR(engine.backward(model->loss({}, {0})), words);
      EXPECT_ERROR(engine.save_checkpoint(scratch() / "run"), words);
      EXPECT_ERROR(engine.load_checkpoint(saved), words);
      EXPECT_ERROR(engine.state_dict(), words);
      EXPECT_ERROR(engine.local_state_dict(), words);
      EXPECT_ERROR(engine.load_state_dict(state), words);
      EXPECT_ERROR(save_weights(model, scratch() / "model.safetensors"), words);
      EXPECT_ERROR(load_weights(model, saved), words);
    }
  }
}

}  // namespace
}  // namespace zeroshard::test
