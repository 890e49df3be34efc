#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(RunTime, TheLossScaleMovesAsDeepSpeeds, 2) {
  const Config config = config_of(
      3, R"("fp16": {"enabled": true, "initial_scale_power": 2, "loss_scale_window": 2},)");
  const auto net = build(make_net, config);
  Engine engine(net, config);
  std::vector<double> scales;
  for (const char outcome : std::string("xx.....xxxx"))
    scales.push_back(step_with(engine, *net, outcome == 'x').loss_scale);
  EXPECT_THAT(scales, testing::ElementsAre(4, 4, 2, 2, 2, 4, 4, 8, 8, 4, 2));
  EXPECT_ERROR(step_with(engine, *net, true), "lowest loss scale");
}

}  // namespace
}  // namespace zeroshard::test
