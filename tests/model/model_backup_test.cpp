#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(ModelChanges, AFailedConstructorKeepsValuesDtypesAndGradients, 2) {
  for (const auto& row : combinations({4, 2})) {
    torch::manual_seed(rank());
    const auto net = row[1] == 1 ? build(make_net) : make_net();
    net->register_buffer("noise", torch::rand({3}));
    net->gain.mutable_grad() = torch::full({}, 7.0, net->gain.device());
    const StateDict before = whole(net);
    const Config config =
        config_of(row[0], R"("bf16": {"enabled": true}, "zeroshard": {"buffer_dtype": "bf16"},)");
    EXPECT_ERROR(Engine(net, config, {.optimizer = [](const ParameterGroup&) { return nullptr; }}),
                 "returned null");
    EXPECT_TRUE(same(whole(net), before));
    EXPECT_EQ(info(net->up->weight).has_value(), row[1] == 1);
    EXPECT_EQ(net->gain.grad().item<double>(), 7);
  }
}

RANKS_TEST(ModelChanges, SavingAnOrdinaryModelLeavesItToItsOwnOptimizer, 2) {
  torch::manual_seed(rank());
  const auto net = make_net();
  const Tensor view = net->up->weight.detach().t();
  const StateDict before = whole(net);
  const fs::path saved = save_checkpoint(net, scratch() / "run");
  EXPECT_TRUE(same(whole(net), before));
  EXPECT_EQ(view.data_ptr(), net->up->weight.data_ptr());
  const auto loaded = make_net();
  load_weights(loaded, saved);
  EXPECT_EQ(same(whole(loaded), before), rank() == 0);
}

RANKS_TEST(ModelChanges, AViewFromBeforeTheEngineIsAnErrorAndForeignMemoryIsOnlyRead, 2) {
  const std::vector<float> original(7, static_cast<float>(rank()));
  std::vector<float> weights = original;
  std::vector<float> table = original;
  const auto net = make_net();
  const Tensor view = net->up->weight.detach().t();
  net->register_parameter("frozen", torch::from_blob(weights.data(), {7}), false);
  net->register_buffer("table", torch::from_blob(table.data(), {7}));
  Engine engine(net, Config());
  EXPECT_EQ(error_of([&] { view.sum(); }), "");
  train(engine, *net, 1);
  EXPECT_ERROR(view.sum(), "view of up.weight");
  EXPECT_EQ(weights, original);
  EXPECT_EQ(table, original);
  EXPECT_TRUE(same(net->buffers().front(), torch::zeros({7})));
}

}  // namespace
}  // namespace zeroshard::test
