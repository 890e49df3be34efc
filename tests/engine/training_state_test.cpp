#include "support/checkpoints.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Resume, AStatedRateOrDecayWinsAndAnUnstatedOneIsKept, 2) {
  const auto after_resuming = [](const std::string& params, const AutoValues& automatic) {
    const auto model = build([] { return bag([](Bag& m) { m.add("w", torch::ones({3})); }); });
    Engine engine(model,
                  config_of(3, R"("optimizer": {"type": "SGD", "params": {)" + params + "}},"),
                  {.automatic = automatic});
    if (!list_checkpoints(scratch() / "run").empty()) engine.load_checkpoint(scratch() / "run");
    const Tensor before = whole((*model)["w"]);
    engine.backward((*model)["w"].sum() * 0);
    const double rate = engine.step().learning_rate;
    engine.save_checkpoint(scratch() / "run");
    const auto decay = (1 - whole((*model)["w"]) / before)[0].item<double>() / rate;
    return std::pair(rate, std::round(decay * 100) / 100);
  };
  EXPECT_EQ(after_resuming(R"("lr": 0.5, "weight_decay": 0.1)", {}), std::pair(0.5, 0.1));
  EXPECT_EQ(after_resuming("", {.learning_rate = 0.25}), std::pair(0.25, 0.1));
  EXPECT_EQ(after_resuming(R"("weight_decay": 0.2)", {}), std::pair(0.25, 0.2));
}

RANKS_TEST(Resume, TheHeadKeepsItsStateWhenTheBodyIsUnfrozenOrFrozen, 2) {
  const auto net = build(make_net);
  const EngineOptions options{
      .groups = {{.parameters = net->up->parameters(), .learning_rate = 0.03}}};
  StateDict head;
  for (const bool unfrozen : {false, true, false}) {
    for (const auto& item : net->named_parameters())
      item.value().set_requires_grad(unfrozen || item.key().starts_with("up."));
    Engine engine(net, config_of(3, kAdamW), options);
    if (!head.is_empty()) {
      engine.load_checkpoint(scratch() / "run");
      EXPECT_TRUE(same(engine.optimizer_state(net->up->weight), head));
    }
    train(engine, *net, 2);
    head = engine.optimizer_state(net->up->weight);
    engine.save_checkpoint(scratch() / "run");
  }
}

RANKS_TEST(Resume, ALoadThatFailsOnAPlugInsStateOrAMetaTensorChangesNothing, 2) {
  const auto plug_in = []<typename Plugin>(std::type_identity<Plugin>) {
    return EngineOptions{.optimizer = [](const ParameterGroup& group) {
      return std::make_unique<Plugin>(group.parameters, 0.01);
    }};
  };
  const auto other = build(make_net, Config(), {}, 2);
  Engine saver(other, Config(), plug_in(std::type_identity<torch::optim::RMSprop>()));
  train(saver, *other, 1);
  const fs::path saved = saver.save_checkpoint(scratch() / "run");
  const auto net = build(make_net);
  Engine engine(net, Config(), plug_in(std::type_identity<torch::optim::Adam>()));
  train(engine, *net, 2);
  const StateDict before = everything(engine, *net);
  EXPECT_ERROR(engine.load_checkpoint(saved), "another optimizer", "RMSprop", "Adam");
  for (const Tensor& bad : {torch::empty({5}, torch::kMeta), torch::ones({5}).to_sparse(),
                            torch::ones({5}, torch::kComplexFloat)}) {
    StateDict state = saver.state_dict();
    state["norm.bias"] = bad;
    EXPECT_ERROR(engine.load_state_dict(state), "norm.bias");
  }
  EXPECT_TRUE(same(everything(engine, *net), before));
  EXPECT_EQ(engine.steps(), 2);
}

RANKS_TEST(Resume, AGroupsOwnRateYieldsWithANoticeOrIsKept, 1) {
  const auto net = build(make_net);
  const auto engine_at = [&](double rate) {
    return Engine(net, Config(), {.groups = {{{net->gain}, rate}}});
  };
  const fs::path saved = engine_at(0.5).save_checkpoint(scratch() / "run");
  for (const bool keeps : {false, true}) {
    Engine engine = engine_at(0.25);
    testing::internal::CaptureStderr();
    engine.load_checkpoint(saved, {.keep_group_settings = keeps});
    EXPECT_EQ(has_all(testing::internal::GetCapturedStderr(), {"lr 0.5", "keep_group_settings"}),
              !keeps);
    EXPECT_EQ(engine.step().learning_rate, keeps ? 0.25 : 0.5);
  }
}

}  // namespace
}  // namespace zeroshard::test
