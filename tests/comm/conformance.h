#pragma once

#include <ranges>

#include "comm/process_groups.h"
#include "support/common.h"

namespace zeroshard::test {

inline Group& world() { return Mesh().impl().groups(device()).all; }

/// Small tensors around large ones, with enough of them for several packs, and an empty one.
inline void expect_coalesced_conformance(Group& group) {
  const int ranks = group.size();
  const auto values = [](int owner, int64_t count, torch::Dtype dtype = torch::kFloat) {
    return ((torch::arange(count, device()) + owner + count) % 13).to(dtype);
  };
  std::vector<int64_t> chunks{3, 70'001, 0, 1, 150'001, 5};
  chunks.insert(chunks.end(), 12 / ranks, 65'001);
  Tensors wholes;
  Tensors owns;
  Tensors terms;
  Tensors sums;
  for (const int64_t chunk : chunks) {
    owns.push_back(values(rank(), chunk, chunk < 5 ? torch::kBFloat16 : torch::kFloat));
    wholes.push_back(owns.back().new_empty({ranks * chunk}));
    terms.push_back(values(rank(), ranks * chunk - std::min<int64_t>(ranks - 1, chunk)));
    sums.push_back(torch::ones({chunk}, device()));
  }
  const int64_t before = group.collectives();
  group.all_gather_coalesced(wholes, owns, "gather").wait();
  group.reduce_scatter_coalesced(sums, terms, "scatter").wait();
  EXPECT_EQ(group.collectives() - before, group.backend_name() == "none" ? 0 : 2);
  for (size_t i = 0; i < chunks.size(); ++i) {
    const int64_t chunk = chunks[i];
    const Tensor sum = torch::zeros({ranks * chunk}, device());
    for (int owner = 0; owner < ranks; ++owner) {
      EXPECT_TRUE(same(wholes[i].narrow(0, owner * chunk, chunk),
                       values(owner, chunk, owns[i].scalar_type())));
      sum.narrow(0, 0, terms[i].numel()) += values(owner, terms[i].numel());
    }
    EXPECT_TRUE(same(sums[i], sum.narrow(0, rank() * chunk, chunk))) << i;
  }
}

/// Some messages are empty, and one takes several rounds.
inline void expect_all_to_all_conformance(Group& group) {
  const auto message = [](int from, int to) {
    const int64_t count = from == 1 && to == 0 ? 1'300'001 : (from + 2 * to) % 3 * 7;
    return torch::arange(count, device()).to(torch::kFloat) + 100 * from + 10 * to;
  };
  Tensors sent;
  Tensors expected;
  std::vector<int64_t> sent_counts;
  std::vector<int64_t> expected_counts;
  for (int peer = 0; peer < group.size(); ++peer) {
    sent_counts.push_back(sent.emplace_back(message(group.rank(), peer)).numel());
    expected_counts.push_back(expected.emplace_back(message(peer, group.rank())).numel());
  }
  const Tensor received = torch::zeros_like(torch::cat(expected));
  group.all_to_all(received, torch::cat(sent), expected_counts, sent_counts, "deal").wait();
  EXPECT_TRUE(same(received, torch::cat(expected)));
}

inline void expect_conformance(Group& group) {
  expect_coalesced_conformance(group);
  expect_all_to_all_conformance(group);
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
