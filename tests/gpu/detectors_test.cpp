// Each test plants a fault for the simulator to find, and runs the same code with the fault fixed.

#include <thread>

#include "comm/process_groups.h"
#include "gpu/simulated.h"
#include "kernels/cuda.h"

namespace zeroshard::test {
namespace {

class SimulatorFinds : public OnSimulator {
 protected:
  static void expect_found(const std::function<void(bool fixed)>& program,
                           const std::vector<std::string>& words, int ranks = 1) {
    on_ranks(ranks, [&] { program(true); });
    EXPECT_EQ(take_faults(), "");
    EXPECT_NE(run_ranks(ranks, [&] { program(false); }).back().code, 0);
    EXPECT_TRUE(has_all(take_faults(), words));
  }
};

Tensor four_ones() { return torch::ones({4}, device()); }
Tensor four_pinned() { return torch::zeros({4}, torch::TensorOptions().pinned_memory(true)); }
float first_of(const Tensor& tensor) { return *static_cast<volatile float*>(tensor.data_ptr()); }

TEST_F(SimulatorFinds, AHostAccessToDeviceMemory) {
  expect_found([](bool fixed) { EXPECT_EQ(first_of(fixed ? four_ones().cpu() : four_ones()), 1); },
               {"host access to device memory", "Float[4] on cuda:0", "aten::fill_"});
}

TEST_F(SimulatorFinds, MixedDevices) {
  for (const torch::Device other : {torch::Device(torch::kCPU), torch::Device(torch::kCUDA, 1)}) {
    expect_found([&](bool fixed) { four_ones() + torch::ones({4}, fixed ? device() : other); },
                 {"mixed devices", "aten::add", "cuda:0", "Float[4] on " + other.str()});
  }
}

TEST_F(SimulatorFinds, AReadThatDoesNotWaitForAWrite) {
  expect_found(
      [](bool fixed) {
        const Tensor values = four_ones();
        const Fence written = SideStream(device()).run([&] { values.mul_(2); });
        if (fixed) written.block_stream();
        EXPECT_EQ(values.sum().item<float>(), 8);
      },
      {"race between streams", "aten::sum (a read on stream 0", "(a write on stream 1",
       "Float[4]"});
}

TEST_F(SimulatorFinds, AWriteThatDoesNotWaitForARead) {
  expect_found(
      [](bool fixed) {
        const Tensor values = four_ones();
        const Fence read = SideStream(device()).run([&] { values.narrow(0, 0, 2).sum(); });
        values.narrow(0, fixed ? 2 : 1, 2).zero_();
        read.block_stream();
      },
      {"race between streams", "aten::zero_ (a write on stream 0", "aten::sum (a read"});
}

TEST_F(SimulatorFinds, AHostReadOfAnUnfinishedDownload) {
  expect_found(
      [](bool polls) {
        const Tensor pinned = four_pinned().copy_(four_ones(), /*non_blocking=*/true);
        for (const Fence copied(device()); !copied.is_over() && polls;) std::this_thread::yield();
        EXPECT_EQ(first_of(pinned), 1);
      },
      {"race between the host and a copy", "Float[4] in pinned memory", "copy_ to the host"});
}

TEST_F(SimulatorFinds, AHostWriteToAnUnfinishedUpload) {
  expect_found(
      [](bool fixed) {
        const Tensor pinned = four_pinned();
        const Tensor uploaded = pinned.narrow(0, 0, 2).to(device(), /*non_blocking=*/true);
        EXPECT_EQ(first_of(pinned), 0);
        pinned.narrow(0, fixed ? 2 : 1, 2).fill_(1);
      },
      {"race between the host and a copy", "copy_ to the device (a read on stream 0"});
}

TEST_F(SimulatorFinds, MemoryThatIsFreedWhileAnotherStreamNeedsIt) {
  expect_found(
      [](bool fixed) {
        const Tensor values = four_ones();
        SideStream(device()).run([&] {
          if (fixed) values.record_stream(current_stream(device()));
          values.sum();
        });
      },
      {"freed too early", "Float[4] on cuda:0", "aten::sum (a read on stream 1"});
}

TEST_F(SimulatorFinds, MemoryThatIsReusedWhileAnotherStreamNeedsIt) {
  expect_found(
      [](bool fixed) {
        four_ones();
        const Tensor reused = torch::empty({4}, device());
        if (fixed) Fence(device()).block_host();
        const c10::StreamGuard guard(other_stream());
        reused.zero_();
        Fence(device()).block_host();
      },
      {"aten::zero_ (a write on stream 1", "before it was reused", "Float[4]"});
}

TEST_F(SimulatorFinds, AContextOnAnotherRanksGpu) {
  expect_found(
      [](bool fixed) {
        const torch::Device own = device();
        std::thread([&] { torch::ones({4}, fixed ? own : torch::kCUDA); }).join();
      },
      {"rank 1: a context on another rank's GPU", "aten::empty uses cuda:0", "is cuda:1"}, 2);
  expect_found(
      [](bool fixed) {
        c10::Event event(torch::kCUDA);
        event.record(current_stream(device()));
        std::thread([&] {
          const c10::DeviceGuard guard(fixed ? device() : torch::Device(torch::kCUDA, 0));
          event.query();
        }).join();
      },
      {"querying an event uses cuda:0"}, 2);
}

TEST_F(SimulatorFinds, AReadOfUninitializedMemory) {
  for (const auto dtype : {torch::kFloat, torch::kBFloat16, torch::kLong, torch::kBool}) {
    expect_found(
        [&](bool fixed) {
          const Tensor values = torch::empty({4}, torch::dtype(dtype).device(device()));
          values.narrow(0, 0, fixed ? 4 : 3).zero_();
          // The clone is no fault, since a copy on the device may include uninitialized padding.
          // Only any() is reported.
          values.clone().any();
        },
        {"uninitialized device memory", "aten::any", text(dtype, "[4]")});
  }
  expect_found([](bool fixed) { (fixed ? four_ones() : torch::empty({4}, device())).cpu(); },
               {"uninitialized device memory", "copy_ to the host"});
}

TEST_F(SimulatorFinds, FaultsInsideTheLibrarysOwnKernels) {
  const auto fill = [](const Tensor& out, int64_t count) {
    cuda::library().fill({}, 0, count, out.data_ptr<float>(), device());
  };
  expect_found([&](bool fixed) { fill(four_ones(), fixed ? 4 : 5); },
               {"illegal address", "fill_kernel", "writes"});
  expect_found([&](bool fixed) { fill(fixed ? four_ones() : four_ones().cpu(), 4); },
               {"illegal address", "fill_kernel", "the host's memory"});
  expect_found(
      [&](bool fixed) {
        const Tensor values = four_ones();
        const Fence filled = SideStream(device()).run([&] { fill(values, fixed ? 3 : 4); });
        values[3].sin();
        filled.block_stream();
      },
      {"race between streams", "fill_kernel (a write on stream 1"});
  expect_found(
      [&](bool fixed) {
        const Tensor logits = torch::empty({1, 4}, device());
        fill(logits, fixed ? 4 : 3);
        cuda::library().row_log_sum_exp({logits.data_ptr(), torch::kFloat, 1, 4, device()},
                                        four_ones().data_ptr<float>());
      },
      {"uninitialized device memory", "log_sum_exp_kernel", "Float[1, 4]"});
}

TEST_F(SimulatorFinds, RunningOutOfMemory) {
  expect_found(
      [](bool fixed) {
        ::setenv("ZEROSHARD_SIMULATOR_MEMORY", fixed ? "8192" : "8191", 1);
        for (int i = 0; i < 3; ++i) torch::ones({1024}, device()).sin();
      },
      {"out of device memory", "aten::sin", "Float[1024]", "4096 of 8191 bytes"});
}

using SimulatorCounts = OnSimulator;

TEST_F(SimulatorCounts, ATransferOverlapsOnlyAProductThatDoesNotWaitForIt) {
  on_ranks(2, [] {
    Group& group = Mesh().impl().groups(device()).all;
    const Tensor matrix = torch::ones({2, 2}, device());
    const Tensor values = torch::ones({4}, device());
    const Tensor pinned = allocate_pinned(4, torch::kFloat, device());
    const SideStream side(device());
    for (const bool waits_first : {true, false, true}) {
      Pending sum = group.all_reduce(values, "sum");
      const Fence copied = side.run([&] { pinned.copy_(matrix.view(-1), /*non_blocking=*/true); });
      matrix.sin();
      if (!waits_first) matrix.mm(matrix);
      sum.wait();
      copied.block_stream();
      matrix.mm(matrix);
    }
    Mesh().any(true);
  });
  EXPECT_EQ(counts().overlapped_collectives, 1);
  EXPECT_EQ(counts().overlapped_copies, 1);
}

TEST_F(SimulatorCounts, LaunchesSyncsAndPeakMemory) {
  on_ranks(2, [] {
    const Tensor values = torch::ones({rank() == 0 ? 1024 : 9999}, device());
    for (int i = 0; i < 3; ++i) values.view({1, -1}).sin();
    torch::_foreach_mul_({values.narrow(0, 0, 2), values.narrow(0, 2, 2)}, 2);
    EXPECT_EQ(values[0].item<float>(), 2);
  });
  const Counts all = counts();
  EXPECT_EQ(std::tuple(all.collectives, all.launches, all.host_syncs, all.peak_bytes),
            std::tuple(0, 6, 1, 8192));
}

}  // namespace
}  // namespace zeroshard::test
