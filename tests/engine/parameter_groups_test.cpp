#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Engine, GroupsHaveTheirOwnRatesAndDecay, 3) {
  const auto net = build(make_net);
  EXPECT_ERROR(Engine(net, Config(), {.groups = {{{net->gain}}, {{net->gain}}}}), "gain",
               "two parameter groups");
  EXPECT_ERROR(Engine(net, Config(), {.groups = {{{torch::ones({2})}}}}), "not a parameter");
  Engine engine(net, config_of(3, kAdamW), {.groups = {{{net->gain}, 0.05, 0.0}}});
  const auto grouped = [](const std::vector<Tensor>& p) {
    using torch::optim::AdamWOptions;
    auto optimizer = std::make_unique<torch::optim::AdamW>(
        std::vector(p.begin() + 1, p.end()), AdamWOptions(0.01).eps(1e-6).weight_decay(0.1));
    optimizer->add_param_group(
        {{p[0]}, std::make_unique<AdamWOptions>(AdamWOptions(0.05).eps(1e-6).weight_decay(0))});
    return optimizer;
  };
  expect_same_training(engine, *net, *make_net(),
                       [](nn::Module& m, Turn turn) { return m.as<Net>()->loss(turn); },
                       {.optimizer = grouped});
}

RANKS_TEST(Engine, ExcludedParametersNeverMoveAndCountForNothing, 3) {
  const std::string warmup =
      R"("scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 2}},)";
  for (const int stage : {0, 3}) {
    const Config config = config_of(stage, kAdamW + warmup);
    const auto net = build(make_net);
    const auto frozen = build(make_net);
    for (const Tensor& parameter : frozen->up->parameters()) parameter.set_requires_grad(false);
    Engine engine(net, config, {.excluded_parameters = net->up->parameters()});
    Engine twin(frozen, config);
    const StateDict before = engine.state_dict();
    EXPECT_EQ(train(engine, *net, 4), train(twin, *frozen, 4));
    const StateDict after = engine.state_dict();
    EXPECT_TRUE(same(after, twin.state_dict()));
    EXPECT_TRUE(same(after["up.weight"], before["up.weight"]));
    EXPECT_FALSE(same(after["down.weight"], before["down.weight"]));
    EXPECT_FALSE(net->up->weight.grad().defined());
    EXPECT_EQ(engine.stats().optimizer_bytes, twin.stats().optimizer_bytes);
  }
}

}  // namespace
}  // namespace zeroshard::test
