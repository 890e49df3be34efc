#include "support/twin.h"

namespace zeroshard::test {
namespace {

std::vector<double> rates(const std::string& scheduler, const EngineOptions& options = {}) {
  const auto net = build(make_net);
  Engine engine(net,
                config_of(3, R"("optimizer": {"type": "SGD", "params": {"lr": 0.1}},)" + scheduler),
                options);
  std::vector<double> seen;
  for (int step = 0; step < 8; ++step) {
    engine.backward(net->loss({}));
    seen.push_back(engine.step().learning_rate);
  }
  return seen;
}

RANKS_TEST(Engine, SchedulesFollowDeepSpeeds, 1) {
  const auto near = [](const std::vector<double>& expected) {
    return testing::Pointwise(testing::DoubleNear(1e-6), expected);
  };
  const auto of = [](const char* type, const char* params) {
    return rates(text(R"("scheduler": {"type": ")", type,
                      R"(", "params": {"warmup_num_steps": 4, )", params, "}},"));
  };
  EXPECT_THAT(of("WarmupLR", ""),
              near({0, 0, 0.05, 0.1 * std::log(3) / std::log(4), 0.1, 0.1, 0.1, 0.1}));
  EXPECT_THAT(
      of("WarmupDecayLR",
         R"("warmup_type": "linear", "total_num_steps": 6, "warmup_min_lr": 0.2, "warmup_max_lr": 0.6)"),
      near({0.2, 0.2, 0.3, 0.4, 0.5, 0.6, 0.4, 0.2}));
  EXPECT_THAT(
      of("WarmupCosineLR",
         R"("warmup_type": "linear", "total_num_steps": 6, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1)"),
      near({0, 0.02, 0.04, 0.06, 0.08, 0.055, 0.01, 0.01}));
  EXPECT_THAT(rates("", {.schedule = [](int64_t updates) { return updates < 2 ? 1 : 0.5; }}),
              near({0.1, 0.1, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05}));
}

}  // namespace
}  // namespace zeroshard::test
