#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(RunTime, AWriteInAReadOnlyGuardIsTheSameErrorOnEveryRank, 3) {
  const auto net = build(make_net);
  Engine engine(net, Config());
  const StateDict before = engine.state_dict();
  for (const bool all_write : {true, false}) {
    const auto write = [&] {
      const GatheredParameters guard(net);
      if (all_write || rank() == 1) net->up->weight.detach().fill_(1);
    };
    EXPECT_ERROR(write(), "up.weight was written inside a read-only");
  }
  EXPECT_TRUE(same(engine.state_dict(), before));
  EXPECT_ERROR(GatheredParameters(net, 3), "from 0 to 2");
}

RANKS_TEST(RunTime, AWriteInAWritableGuardReachesTheMasters, 3) {
  for (const auto& row : combinations({4, 2})) {
    const Config config =
        config_of(row[0], R"("bf16": {"enabled": true},)", row[1] == 1 ? kOffload : "");
    const auto net = build(make_net, config);
    Engine engine(net, config, {.schedule = [](int64_t updates) { return updates == 0 ? 1 : 0; }});
    train(engine, *net, 1);
    StateDict expected = engine.state_dict();
    expected["up.weight"].narrow(1, 0, 2).fill_(3);
    {
      const GatheredParameters outer(net);
      const GatheredParameters guard(net->up, 2);
      net->up->weight.detach().narrow(1, 0, 2).fill_(1 + rank());
    }
    train(engine, *net, 1);
    EXPECT_TRUE(same(engine.state_dict(), expected));
    EXPECT_TRUE(same(net->up->weight, expected["up.weight"].to(torch::kBFloat16)));
  }
}

RANKS_TEST(Guard, AWriteThatThrowsHalfwayIsUndoneOnEveryRank, 1, 3) {
  for (const int stage : {0, 1, 3}) {
    const auto net = build(make_net);
    Engine engine(net, config_of(stage, kAdamW));
    const StateDict before = whole(net);
    const int source = world_size() - 1;
    const auto write_half = [&] {
      const GatheredParameters guard(net->up, source);
      if (rank() != source) return;
      net->up->weight.detach().zero_();
      fail("no bias to be found");
    };
    EXPECT_ERROR(write_half(), rank() == source ? "no bias" : text("rank ", source, " threw"));
    EXPECT_TRUE(same(whole(net), before)) << stage;
    EXPECT_TRUE(same(engine.state_dict(), before)) << stage;
  }
}

}  // namespace
}  // namespace zeroshard::test
