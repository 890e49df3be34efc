#include <latch>
#include <thread>

#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Scope, ThreadsMayMakeTheFirstUseOfADeferredBufferTogether, 1) {
  constexpr int64_t kSize = 3'000'001;
  for (int trial = 0; trial < 10; ++trial) {
    const Tensor buffer = build([] { return torch::full({kSize}, 2.0); });
    std::latch ready(4);
    std::array<const void*, 4> addresses{};
    {
      std::vector<std::jthread> threads;
      threads.reserve(addresses.size());
      for (const void*& address : addresses) {
        threads.emplace_back([&] {
          ready.arrive_and_wait();
          EXPECT_EQ(buffer.min().item<float>(), 2);
          address = buffer.const_data_ptr();
        });
      }
    }
    EXPECT_THAT(addresses, testing::Each(buffer.const_data_ptr()));
  }
}

RANKS_TEST(Traps, RawAccessToAbsentDataIsOurError, 2) {
  const auto layer = build([] { return nn::Linear(5, 5); });
  for (int pass = 0; pass < 2; ++pass) {
    EXPECT_ERROR(layer->weight.data_ptr(), "GatheredParameters");
    EXPECT_ERROR((layer->weight.accessor<float, 2>()), "GatheredParameters");
    EXPECT_ERROR(layer->weight.detach().set_(torch::ones({3}).storage()), "set_", "copy_");
    EXPECT_ERROR(torch::save(layer, (scratch() / text(rank())).string()), "save_checkpoint");
    shard(layer);
  }
  const GatheredParameters guard(layer);
  EXPECT_TRUE(has_data(layer->weight));
}

}  // namespace
}  // namespace zeroshard::test
