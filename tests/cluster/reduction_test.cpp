// Sums of 16-bit gradients over many ranks, against the same mean in fp64.

#include "support/twin.h"

namespace zeroshard::test {
namespace {

struct Layout {
  int stage;
  std::string zero_keys;
};
const std::vector<Layout> kLayouts{{3, ""},
                                   {0, ""},
                                   {3, R"("mics_shard_size": 4,)"},
                                   {2, R"("offload_optimizer": {"device": "cpu"},)"}};

/// Each rank's gradient is `of_rank`. Expects every element of their mean within `relative_error`.
void expect_mean(const std::string& keys, torch::Dtype dtype,
                 const std::function<Tensor(int)>& of_rank, double relative_error) {
  Tensor mean = torch::zeros({101}, torch::kDouble);
  for (int rank = 0; rank < world_size(); ++rank)
    mean += of_rank(rank).to(dtype).to(torch::kCPU, torch::kDouble) / world_size();
  for (const auto& [stage, zero_keys] : kLayouts) {
    SCOPED_TRACE(text("stage ", stage, ", ", keys, zero_keys));
    const Config config = config_of(stage, keys, zero_keys);
    const auto model =
        build([] { return bag([](Bag& m) { m.add("w", torch::zeros({101})); }); }, config);
    Engine engine(model, config);
    engine.backward(((*model)["w"] * of_rank(rank()).to(device(), dtype)).sum());
    EXPECT_TRUE(
        close(whole(engine.gradient((*model)["w"])) / mean, torch::ones({101}), relative_error));
    const StepResult result = engine.step();
    EXPECT_TRUE(result.applied);
    EXPECT_NEAR(result.gradient_norm / mean.norm().item<double>(), 1, relative_error);
  }
}

RANKS_TEST(Reduction, SixteenRanksLoseNoAccuracyAndDoNotOverflow, 16) {
  if (simulated()) ::setenv("ZEROSHARD_SIMULATOR_GPUS", "16", 1);
  const std::string bf16 = R"("bf16": {"enabled": true},)";
  const std::string fp16 = R"("fp16": {"enabled": true, "loss_scale": 1},)";
  // Rounding to nearest is off by at most 2^-8 of the value in bf16, and 2^-11 in fp16. A mean may
  // be rounded twice: within the ranks that share a shard, and across their replicas.
  const double bf16_error = 2.0 / 256;
  const double fp16_error = 2.0 / 2048;

  // A sum that is rounded at every hop loses all the small terms that follow the large one.
  const auto one_large = [](double large) {
    return [=](int rank) { return torch::where(torch::arange(101) % 16 == rank, large, 1.0); };
  };
  expect_mean(bf16, torch::kBFloat16, one_large(256), bf16_error);
  expect_mean(fp16, torch::kHalf, one_large(2048), fp16_error);

  // A mean of these fits in fp16, but a sum of two does not.
  const auto all_large = [](int /*rank*/) { return torch::full({101}, 49152.0); };
  for (const char* more : {"", R"("communication_data_type": "fp16",)",
                           R"("zeroshard": {"master_weights": false},)"}) {
    expect_mean(fp16 + more, torch::kHalf, all_large, fp16_error);
  }
  // Dividing these by 16 in fp16 would cost them most of their digits.
  const auto all_small = [](int /*rank*/) { return torch::linspace(6.2e-5, 1.2e-4, 101); };
  expect_mean(fp16, torch::kHalf, all_small, fp16_error);
}

}  // namespace
}  // namespace zeroshard::test
