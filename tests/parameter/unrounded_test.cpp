#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Masters, Fp32ValuesArriveUnroundedByEveryWay, 1, 3) {
  const auto make = [] { return nn::Linear(7, 5); };
  torch::manual_seed(3);
  const auto source = make();
  const StateDict exact = whole(source);
  const fs::path file = scratch() / text("exact-", rank(), ".safetensors");
  save_weights(source, file);
  const auto guarded_copy = [&](const nn::Linear& layer) {
    const GatheredParameters guard(layer, 0);
    if (rank() == 0) assign(layer, exact);
  };
  for (const auto& row : combinations({4, 3})) {
    const Config config = config_of(row[0], R"("bf16": {"enabled": true},)", kOffloads[row[1]]);
    const auto expect_exact = [&](
                                  const char* way, const nn::Linear& layer,
                                  const std::function<void(Engine&)>& then = [](Engine&) {}) {
      Engine engine(layer, config);
      then(engine);
      EXPECT_TRUE(same(engine.state_dict(), exact)) << way << " at stage " << row[0];
      EXPECT_TRUE(same(whole(layer->weight), exact["weight"].to(torch::kBFloat16))) << way;
    };
    const auto given = [&](nn::Linear layer, const std::function<void(const nn::Linear&)>& write) {
      write(layer);
      return layer;
    };
    const auto copy = [&](const nn::Linear& layer) { assign(layer, exact); };
    const auto load = [&](const nn::Linear& layer) { load_weights(layer, file); };
    expect_exact("a plain model", given(make(), copy));
    expect_exact("an fp32 scope", given(build(make), load));
    expect_exact("a copy", given(build(make, config), copy));
    expect_exact("a file", given(build(make, config), load));
    expect_exact("a guard", given(build(make, config), guarded_copy));
    const nn::Linear layer = build(make, config);
    expect_exact("a guard under the engine", layer, [&](Engine&) {
      guarded_copy(layer);
      const GatheredParameters unchanged(layer, 0);
    });
  }
}

}  // namespace
}  // namespace zeroshard::test
