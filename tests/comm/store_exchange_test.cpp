#include "comm/store_exchange.h"

#include <iostream>

#include "comm/job.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

void expect_linear_traffic() {
  ::setenv("ZEROSHARD_DEVICE", "cpu", 1);
  Engine engine(build([] { return nn::Linear(3, 64); }), Config());
  const StoreExchange::Traffic& traffic = Job::get().store_exchange().traffic();
  const auto so_far = [&] {
    return torch::tensor({traffic.requests.load(), traffic.value_bytes.load()});
  };
  const Tensor before = so_far();
  engine.save_checkpoint(scratch() / text("run", world_size()), {.asynchronous = true});
  engine.wait_for_checkpoint();
  const Tensor total = Mesh().mean((so_far() - before).to(torch::kDouble)) * world_size();
  if (rank() == 0)
    std::cout << world_size() << " ranks: " << total[0].item() << " requests, " << total[1].item()
              << " bytes\n";
  // Each rank makes four requests in each of the three exchanges, and one rank reads the reports.
  EXPECT_EQ(total[0].item<double>(), 12 * world_size() + 1);
  EXPECT_LT(total[1].item<double>(), 1000 * world_size());
}

TEST(StoreExchange, AnAsynchronousSaveMakesTrafficInProportionToTheRanks) {
  for (const int ranks : {8, 16, 32}) std::cout << on_ranks(ranks, expect_linear_traffic);
}

RANKS_TEST(StoreExchange, ReportsKeepTheirBytesAndAllRanksLearnOneFailure, 3) {
  Mesh().any(true);
  StoreExchange& exchange = Job::get().store_exchange();
  const std::vector<std::string> messages{"", std::string("\n1 2\n\0\xff", 7), " 7"};
  const Reports good =
      exchange.report({0, 1, 2}, "good", {.message = messages[rank()], .collects = rank() > 0});
  EXPECT_FALSE(good.failure);
  EXPECT_EQ(good.messages, rank() > 0 ? messages : std::vector<std::string>());

  const Reports bad =
      exchange.report({0, 1, 2}, "bad", {rank() > 0, messages[rank()], /*collects=*/true});
  const auto [member, error] = bad.failure.value_or(std::pair(0, "none"));
  EXPECT_GT(member, 0);
  EXPECT_EQ(error, messages[member]);
  EXPECT_TRUE(agreed(torch::tensor({1.0 * member})));
}

}  // namespace
}  // namespace zeroshard::test
