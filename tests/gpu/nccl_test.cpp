// These tests check that the simulated NCCL is at least as strict as the real one.

#include <csignal>
#include <thread>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "comm/store.h"
#include "gpu/simulated.h"
#include "kernels/cuda.h"

namespace zeroshard::test {
namespace {

using SimulatedNccl = OnSimulator;
using Nccl = c10::intrusive_ptr<c10d::Backend>;

/// A communicator of all ranks, with none of zeroshard's checks around it.
Nccl bare_nccl(const std::string& name = "first") {
  const Environment environment = Environment::read();
  const StorePtr store =
      c10::make_intrusive<c10d::PrefixStore>(name, connect_store(environment, environment.timeout));
  return cuda::library().connect_nccl({store, rank(), world_size(), device(), environment.timeout});
}

auto all_reduce(const Nccl& nccl, const Tensor& values) {
  Tensors tensors{values};
  return nccl->allreduce(tensors);
}

TEST_F(SimulatedNccl, RunsOnItsOwnStreamAndNeverBlocksTheHost) {
  on_ranks(2, [] {
    const Nccl nccl = bare_nccl();
    const Tensor values = torch::ones({4}, device());
    // Rank 1 starts its all-reduce only after wait() has returned on rank 0.
    while (rank() == 1 && !fs::exists(scratch() / "waited")) std::this_thread::yield();
    all_reduce(nccl, values)->wait();
    if (rank() == 0) write("waited", "");
    EXPECT_TRUE(same(values, torch::full({4}, 2.0)));
  });
  run_ranks(2, [] {
    const Tensor values = torch::ones({4}, device());
    all_reduce(bare_nccl(), values);
    values.sum();
  });
  EXPECT_TRUE(has_all(take_faults(), {"race", "all-reduce of Float[4]", "a write on stream 101"}));
}

TEST_F(SimulatedNccl, HasNoTagsAndNoLengthCheck) {
  on_ranks(2, [] {
    const Tensor values = torch::full({4 + rank()}, 1.0 + rank(), device());
    all_reduce(bare_nccl(), values)->wait();
    EXPECT_EQ(values[0].item<float>(), 3);
  });
  EXPECT_TRUE(has_all(take_faults(), {"collectives in different orders", "all-reduce of Float[4]",
                                      "all-reduce of Float[5]"}));
}

TEST_F(SimulatedNccl, ReportsCommunicatorsThatAreUsedInDifferentOrders) {
  for (const bool same_order : {true, false}) {
    on_ranks(2, [&] {
      std::array both{bare_nccl("first"), bare_nccl("second")};
      if (!same_order && rank() == 1) std::swap(both[0], both[1]);
      const Tensor values = torch::ones({2, 4}, device());
      for (const auto& work : {all_reduce(both[0], values[0]), all_reduce(both[1], values[1])})
        work->wait();
      EXPECT_TRUE(same(values, torch::full({2, 4}, 2.0)));
    });
    EXPECT_EQ(has_all(take_faults(), {"different orders", "on another communicator"}), !same_order);
  }
}

TEST_F(SimulatedNccl, RoundsASumAtEveryHop) {
  on_ranks(4, [] {
    // In bf16, 256 + 1 is 256. The ring that ends at rank 3 starts at rank 0, and so loses each 1.
    const auto options = torch::dtype(torch::kBFloat16).device(device());
    Tensor whole = torch::full({4}, rank() == 0 ? 256 : 1, options);
    Tensor own = torch::empty({1}, options);
    bare_nccl()->_reduce_scatter_base(own, whole)->wait();
    EXPECT_EQ(own.item<float>(), (std::array{260, 260, 256, 256}.at(rank())));
  });
}

TEST_F(SimulatedNccl, IsSilentWhenAPeerDiesAndSeemsToSucceedWhenAborted) {
  const auto ended = run_ranks(2, [] {
    const Nccl nccl = bare_nccl();
    const Tensor values = torch::ones({4}, device());
    all_reduce(nccl, values)->wait();
    EXPECT_EQ(values[0].item<float>(), 2);
    if (rank() == 1) std::raise(SIGKILL);
    const auto work = all_reduce(nccl, values);
    std::this_thread::sleep_for(std::chrono::seconds(1));
    EXPECT_FALSE(work->isCompleted());
    nccl->abort();
    EXPECT_TRUE(work->wait());
    EXPECT_TRUE(values[0].isnan().item<bool>());
  });
  EXPECT_EQ(ended[0].code, 0) << ended[0].output;
}

TEST_F(SimulatedNccl, RefusesTwoRanksOnOneGpu) {
  on_ranks(2, [] {
    ::setenv("CUDA_VISIBLE_DEVICES", "3", 1);
    EXPECT_ERROR(all_reduce(bare_nccl(), torch::ones({4}, device())), "Duplicate GPU");
  });
}

TEST_F(SimulatedNccl, ACoalescedGroupCountsOnce) {
  on_ranks(3, [] {
    const Nccl nccl = bare_nccl();
    Tensors owns{torch::full({1}, 1.0 * rank(), device()), torch::ones({5}, device())};
    Tensors wholes{torch::empty({3}, device()), torch::empty({15}, device())};
    nccl->allgather_into_tensor_coalesced(wholes, owns)->wait();
    EXPECT_TRUE(same(wholes[0], torch::arange(3.0)));
    nccl->reduce_scatter_tensor_coalesced(owns, wholes)->wait();
    EXPECT_TRUE(same(owns[1], torch::full({5}, 3.0)));
  });
  EXPECT_EQ(counts().collectives, 2);
}

}  // namespace
}  // namespace zeroshard::test
