#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Guard, AWriteThroughAPointerInAReadOnlyOneIsAnErrorOnEveryRank, 3) {
  for (const int stage : {1, 3}) {
    const auto net = build(make_net);
    Engine engine(net, config_of(stage));
    const StateDict before = engine.state_dict();
    const auto write = [&] {
      const GatheredParameters guard(net);
      if (rank() == 1) torch::from_blob(net->up->weight.data_ptr(), {2}, device()).neg_();
    };
    EXPECT_ERROR(write(), "up.weight was written inside a read-only");
    EXPECT_TRUE(same(whole(net), before));
  }
}

RANKS_TEST(Guard, SetDataInAWritableOneSetsTheValues, 3) {
  const auto net = build(make_net);
  Engine engine(net, config_of(3, kAdamW));
  const Tensor values = data({13, 5}, rank());
  {
    const GatheredParameters guard(net->up, 1);
    if (rank() > 0) net->up->weight.set_data(values);
  }
  EXPECT_TRUE(same(engine.state_dict()["up.weight"], data({13, 5}, 1)));
  train(engine, *net, 1);
  EXPECT_FALSE(same(net->up->weight, data({13, 5}, 1)));
  EXPECT_TRUE(same(values, data({13, 5}, rank())));
}

}  // namespace
}  // namespace zeroshard::test
