#include "support/checkpoints.h"
#include "support/language.h"

namespace zeroshard::test {
namespace {

StateDict collected(ModuleRef module, const FullTensorOptions& options) {
  StateDict state;
  for (const auto& [name, tensor] : full_tensors(module, options)) state.insert(name, tensor.cpu());
  return state;
}

void expect_tensors(const StateDict& found, const StateDict& expected, double tolerance = 0) {
  EXPECT_EQ(found.size(), expected.size());
  for (const auto& item : expected)
    EXPECT_TRUE(close(found[item.key()], item.value(), tolerance)) << item.key();
}

RANKS_TEST(FullTensors, AreThoseOfThePlainModelWithAnyBucket, 1, 3) {
  const auto net = build(make_full_net);
  const StateDict expected = whole(net);
  for (const int64_t bytes : {1, 300, 1 << 20})
    expect_tensors(collected(net, {.bucket_bytes = bytes}), expected);
  const auto plain = make_full_net();
  expect_tensors(collected(plain, {}), whole(plain));

  const StateDict halves = collected(net, {.dtype = torch::kBFloat16, .rank0_only = true});
  EXPECT_EQ(halves.is_empty(), rank() > 0);
  for (const auto& item : halves) {
    const Tensor& own = expected[item.key()];
    EXPECT_TRUE(same(item.value(), own.is_floating_point() ? own.to(torch::kBFloat16) : own));
  }
  for (const auto& [name, tensor] : full_tensors(net)) tensor.zero_();
  expect_tensors(whole(net), expected);
}

RANKS_TEST(FullTensors, ComeFromTheMastersAndLeaveTrainingAsItWas, 3) {
  for (int stage = 0; stage <= 3; ++stage) {
    const Config config = config_of(stage, kAdamW + R"("bf16": {"enabled": true},)");
    const auto net = build(make_net, config);
    const auto other = build(make_net, config);
    Engine engine(net, config);
    Engine undisturbed(other, config);
    EXPECT_EQ(train(engine, *net, 2), train(undisturbed, *other, 2));
    const Tensor weight = collected(net, {.dtype = torch::kFloat})["up.weight"];
    EXPECT_FALSE(same(weight, weight.to(torch::kBFloat16).to(torch::kFloat)));
    EXPECT_TRUE(same(weight.to(torch::kBFloat16), whole(net->up->weight)));
    full_tensors(net, {.bucket_bytes = 1}).next();  // A loop may end early.
    EXPECT_EQ(train(engine, *net, 2), train(undisturbed, *other, 2));
  }
}

RANKS_TEST(FullTensors, JoinSlicesAndMergeAdapters, 4) {
  for (const bool llama : {true, false}) {
    const auto split = build_on(Mesh({2}), odd_model(llama));
    add_lora(split, {.rank = 2, .alpha = 3});
    Engine engine(split, config_of(3, kAdamW));
    train_language(engine, *split, 2);
    const auto merged = build_on(Mesh::solo(), odd_model(llama), Config(), 2);
    assign(merged, collected(split, {.merge = true}));
    EXPECT_TRUE(close(language_loss(*merged, {}).detach(), language_loss(*split, {}).detach()));
  }
}

RANKS_TEST(FullTensors, HoldOneBucketAtATime, 2) {
  const auto model = build([] {
    return bag([](Bag& m) {
      for (int i = 0; i < 24; ++i) m.add(text("w", i), torch::ones({1023, 1025}));
    });
  });
  shard(model);
  const MemoryMeter meter;
  int count = 0;
  for (const auto& each : full_tensors(model, {.bucket_bytes = 8 << 20}))
    count += each.second.numel() == 1023 * 1025 ? 1 : 0;
  EXPECT_EQ(count, 24);
  EXPECT_LT(meter.peak(), 40);
}

RANKS_TEST(FullTensors, RanksThatWantDifferentTensorsGetAnError, 2) {
  const auto net = build(make_net);
  EXPECT_ERROR(collected(net, {.dtype = rank() == 0 ? torch::kHalf : torch::kFloat}),
               "same options");
}

}  // namespace
}  // namespace zeroshard::test
