#pragma once

#include <ranges>

#include "comm/process_groups.h"
#include "support/common.h"

namespace zeroshard::test {

inline Group& world() { return Mesh().impl().groups(device()).all; }

inline void expect_conformance(Group& group) {
  const int ranks = group.size();
  for (const auto dtype : {torch::kFloat, torch::kBFloat16, torch::kHalf, torch::kDouble}) {
    for (const int64_t chunk : {1, 7, dtype == torch::kDouble ? 540'001 : 1001}) {
      const auto values = [&](int owner, int64_t count) {
        return ((torch::arange(count, device()) + owner) % 13).to(dtype);
      };
      const Tensor all = torch::empty({ranks * chunk}, values(0, 1).options());
      group.all_gather(all, values(rank(), chunk), "gather").wait();
      for (int owner = 0; owner < ranks; ++owner)
        EXPECT_TRUE(same(all.narrow(0, owner * chunk, chunk), values(owner, chunk)));

      const int64_t count = ranks * chunk - std::min<int64_t>(2, ranks * chunk - 1);
      Tensor sum = torch::zeros_like(all);
      for (int owner = 0; owner < ranks; ++owner) sum.narrow(0, 0, count) += values(owner, count);
      const Tensor own = torch::ones({chunk}, all.options());
      const Tensor reduced = values(rank(), count);
      const Tensor sent = values(rank(), count);
      // Start several collectives at once, and wait for them in reverse order.
      std::array pending{group.reduce_scatter(own, values(rank(), count), "scatter"),
                         group.all_reduce(reduced, "reduce"),
                         group.broadcast(sent, ranks - 1, "send")};
      for (Pending& one : pending | std::views::reverse) one.wait();
      EXPECT_TRUE(same(own, sum.narrow(0, rank() * chunk, chunk)));
      EXPECT_TRUE(same(reduced, sum.narrow(0, 0, count)));
      EXPECT_TRUE(same(sent, values(ranks - 1, count)));
    }
  }
  const auto messages = group.all_gather_object(std::string(rank() * 100, 'x'), "exchange");
  for (int owner = 0; owner < ranks; ++owner)
    EXPECT_EQ(messages[owner], std::string(owner * 100, 'x'));
}

}  // namespace zeroshard::test
