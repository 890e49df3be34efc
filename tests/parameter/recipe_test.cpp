#include "comm/process_groups.h"
#include "parameter/sharded_parameter.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Init, OverwrittenInitializersNeverRunAndNoWeightIsSent, 2) {
  const auto layer = build([] {
    nn::Linear made(1000, 1000);
    nn::init::normal_(made->weight, 0, 0.5);
    return made;
  });
  EXPECT_EQ(ShardedParameter::of(layer->weight)->recipe().describe(), "normal(0, 0.5)");
  shard(layer);
  EXPECT_LT(Mesh().impl().groups(device()).all.bytes_sent(), 1000);
}

RANKS_TEST(Init, OnlyThePaddingRowIsZeroAndItStaysSo, 3) {
  for (const int64_t row : {0, 3, 7, 10}) {
    const auto table =
        build([=] { return nn::Embedding(nn::EmbeddingOptions(11, 5).padding_idx(row)); });
    Engine engine(table, config_of(3, kAdamW));
    for (int step = 0; step <= 3; ++step) {
      EXPECT_TRUE(same((whole(table->weight) == 0).sum(1), (torch::arange(11) == row) * 5)) << row;
      engine.backward(table.ptr()->forward(torch::arange(11, device())).exp().mean());
      engine.step();
    }
  }
}

RANKS_TEST(Init, WritesThroughViewsMatchPlainLibTorch, 1, 3) {
  const auto make = [] {
    return bag([](Bag& m) {
      Tensor w = m.add("w", torch::full({301, 299}, 2.0)).detach();
      w.narrow(1, 5, 100).fill_(3);
      w.t()[7].zero_();
      w.slice(0, 0, 301, 3).mul_(0.5);
      w.fill_diagonal_(9);
      w.index_put_({4, torch::indexing::Slice()}, 1.5);
      w[10].copy_(torch::arange(299.0));
      w.add_(torch::arange(299.0));
      w.narrow(0, 20, 100).sub_(torch::ones({100, 299}));
      w.select(1, 3).copy_(torch::arange(301.0));
      for (int i = 0; i < 700; ++i) w[i % 301].add_(1);
      w.triu_(-250);
    });
  };
  EXPECT_TRUE(same(whole(build(make)), whole(make())));
}

RANKS_TEST(Traps, LastBitsDoNotDependOnCutsOrThreads, 2, 3, 5) {
  at::set_num_threads(1 + rank() % 3);
  expect_reference_values([] {
    return bag([](Bag& m) {
      m.add("sigmoid", torch::randn({100003}).sigmoid());
      m.add("pow", torch::rand({7, 20011}).pow(1.7));
      m.add("sum", torch::randn({70001}, torch::kBFloat16)
                       .add(torch::randn({70001}, torch::kBFloat16), 0.3));
      m.add("small", torch::randn({101})).detach().sigmoid_();
    });
  });
}

}  // namespace
}  // namespace zeroshard::test
