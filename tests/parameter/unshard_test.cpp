#include "comm/process_groups.h"
#include "parameter/sharded_parameter.h"
#include "support/common.h"
#include "support/stack.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(RunTime, ASteadyStepAllocatesNoBuffers, 1, 3) {
  const auto model = build([] { return std::make_shared<Stack>(6, 701); });
  // Turn overlap off, so that the set of free buffers does not depend on timing.
  Engine engine(model, config_of(3, "", R"("overlap_comm": false,)"));
  const auto allocations_after = [&](int steps) {
    for (int step = 0; step < steps; ++step) {
      engine.backward(model->run(data({1, 701}, 0), {0, 1, 2, 3, 4, 5}).sum());
      engine.step();
    }
    return Mesh().impl().groups(device()).pool->allocations();
  };
  const int64_t settled = allocations_after(3);
  EXPECT_EQ(allocations_after(5), settled);
  // With one rank the shard is the full parameter, so a gather needs no buffer and no copy.
  EXPECT_EQ(settled > 0, world_size() > 1 && device().is_cpu());
  const GatheredParameters guard(model);
  const Tensor weight = model->layers[0]->weight;
  EXPECT_EQ(weight.data_ptr() == ShardedParameter::of(weight)->store().padded().tensor().data_ptr(),
            world_size() == 1);
}

RANKS_TEST(RunTime, AHeadsGradientTakesThePlaceOfItsGatheredWeight, 3) {
  const auto make = [] { return bag([](Bag& m) { m.add("head", torch::randn({40009, 127})); }); };
  const Tensor targets = torch::arange(16, device()) * 2503;
  const auto model = build(make);
  const Tensor head = (*model)["head"];
  const Tensor twin = whole(head).to(device()).requires_grad_();
  Engine engine(model, config_of(3, kAdamW));
  engine.backward(linear_cross_entropy(data({16, 127}, 1), head, targets));
  linear_cross_entropy(data({16, 127}, 1), twin, targets).backward();
  EXPECT_EQ(Mesh().impl().groups(device()).pool->allocations(), device().is_cpu() ? 1 : 0);
  // Use the weight twice in a row. The second use must read the weight, and not the gradient that
  // the first use wrote into the gathered buffer.
  const auto loss = [&](const Tensor& weight) {
    const Tensor hidden = torch::embedding(weight, targets.flip(0)) / 9;
    return linear_cross_entropy(hidden, weight, targets) +
           linear_cross_entropy(hidden.sin(), weight, targets);
  };
  for (int pass = 0; pass < 3; ++pass) {
    engine.backward(loss(head));
    loss(twin).backward();
    EXPECT_TRUE(close(engine.gradient(head), twin.grad()));
  }
}

RANKS_TEST(Traps, AutogradKeepsNoWholeCopyInTheComputeDtypeOrUnderRecompute, 2) {
  const auto held_after_forward = [](const std::string& precision, bool scales, bool recomputes) {
    const Config config = config_of(3, precision, R"("stage3_prefetch_bucket_size": 0,)");
    const auto model = build(
        [] {
          return bag([](Bag& m) {
            for (int i = 0; i < 12; ++i) m.add(text("w", i), torch::zeros({1024, 1024}));
          });
        },
        config);
    Engine engine(model, config);
    const auto forward = [&] {
      Tensor x = data({1, 1024}, 0).to(model->parameters()[0].scalar_type()).requires_grad_();
      for (const Tensor& w : model->parameters()) {
        const auto layer = [=](const Tensor& input) { return input.mm(scales ? w * 0.5 : w); };
        x = recomputes ? recompute(layer, x) : layer(x);
      }
      return x.sum();
    };
    engine.backward(forward());
    const MemoryMeter meter;
    const Tensor loss = forward();
    return meter.now();
  };
  EXPECT_GT(held_after_forward("", true, false), 40);
  EXPECT_LT(held_after_forward("", true, true), 10);
  EXPECT_LT(held_after_forward(R"("bf16": {"enabled": true},)", false, false), 10);
}

}  // namespace
}  // namespace zeroshard::test
