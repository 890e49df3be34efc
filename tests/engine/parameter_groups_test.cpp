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

}  // namespace
}  // namespace zeroshard::test
