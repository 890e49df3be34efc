#include "support/checkpoints.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

TEST(Checkpoint, APlugInOptimizersStateIsElasticToo) {
  const auto run = [](bool loads) {
    const auto net = build(make_net, Config(), {}, loads ? 2 : 1);
    Engine engine(net, Config(), {.optimizer = [](const ParameterGroup& group) {
                    return std::make_unique<torch::optim::Adam>(
                        group.parameters, torch::optim::AdamOptions().amsgrad(true).eps(1e-4));
                  }});
    if (loads) {
      engine.load_checkpoint(scratch() / "run");
      EXPECT_ERROR(Engine(build(make_net), Config()).load_checkpoint(scratch() / "run"), "plug-in",
                   "weights_only");
    } else {
      train(engine, *net, 2);
      engine.save_checkpoint(scratch() / "run");
    }
    engine.backward(net->loss({}));
    engine.step();
    const StateDict state = everything(engine, *net);
    if (!loads) return remember(state, "expected");
    EXPECT_TRUE(state.contains("gain/max_exp_avg_sq"));
    EXPECT_TRUE(close(state, recall("expected", state), 1e-6));
  };
  on_ranks(3, [&] { run(false); });
  on_ranks(2, [&] { run(true); });
}

}  // namespace
}  // namespace zeroshard::test
