#include "parameter/sharded_parameter.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Models, LoadingReadsOnlyTheRanksBytesInFewCollectivesAndLittleMemory, 4) {
  // The file holds 200 tensors of 2 MB each.
  const auto make = [](int count) {
    return bag([=](Bag& m) {
      for (int i = 0; i < count; ++i) m.add(text("w", i), torch::randn({500, 1000}));
    });
  };
  save_weights(build([&] { return make(200); }), scratch() / "model.safetensors");
  const auto load = [&](int count) {
    const auto model = build([&] { return make(count); }, Config(), {}, 2);
    const int64_t before = collectives();
    // Each parameter is allocated just before progress is reported for it.
    bool fills = false;
    load_weights(model, scratch() / "model.safetensors", {.progress = [&](int64_t, int64_t) {
                   for (const Tensor& w : model->parameters())
                     fills =
                         fills || has_all(ShardedParameter::of(w)->recipe().describe(), {"normal"});
                 }});
    EXPECT_FALSE(fills);
    return std::pair(model, collectives() - before);
  };
  const int64_t few = load(2).second;
  const MemoryMeter meter;
  const int64_t before = bytes_read();
  const auto [model, many] = load(200);
  EXPECT_LT(meter.peak(), 100e6 / (1 << 20) + 16);
  EXPECT_NEAR(bytes_read() - before, 100e6, 1e6);
  EXPECT_EQ(many, few);
  EXPECT_TRUE(same(local_shard((*model)["w199"]),
                   local_shard((*build([&] { return make(200); }))["w199"])));
}

RANKS_TEST(Models, TiedNamesMustHaveTheSameValuesInTheFile, 2) {
  const auto tied = build(
      [] { return bag([](Bag& m) { m.add("head", m.add("embedding", torch::zeros({5, 3}))); }); });
  for (const double head : {1.0, 2.0}) {
    const fs::path file = scratch() / text(rank(), ".safetensors");
    save_weights(bag([&](Bag& m) {
                   m.add("embedding", torch::ones({5, 3})),
                       m.add("head", torch::full({5, 3}, head));
                 }),
                 file);
    EXPECT_EQ(has_all(error_of([&] { load_weights(tied, file); }), {"embedding and head", "tied"}),
              head == 2);
    EXPECT_TRUE(same((*tied)["head"], torch::ones({5, 3})));
  }
}

RANKS_TEST(Load, AFileThatChangesBeforeItsWeightsAreReadIsAnError, 1) {
  const fs::path file = scratch() / "base.safetensors";
  save_weights(make_net(), file);
  const auto net = build(make_net);
  load_weights(net, file, {.lazy = true});
  fs::last_write_time(file, fs::last_write_time(file) + std::chrono::seconds(1));
  EXPECT_ERROR(shard(net), "base.safetensors", "has changed");
}

}  // namespace
}  // namespace zeroshard::test
