// These tests check behaviour of the library on GPUs that only the simulator can observe.

#include <thread>

#include <ATen/DeviceAccelerator.h>

#include "base/json.h"
#include "comm/process_groups.h"
#include "comm/schedule.h"
#include "gpu/simulated.h"
#include "support/program.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

using SimulatedGpus = OnSimulator;

TEST_F(SimulatedGpus, EightTrainAndThreeResumeWithTheLossesOfTheCpu) {
  std::string command = training();
  command.replace(command.find("--batch-size 6"), std::strlen("--batch-size 6"), "--batch-size 24");
  ::setenv("ZEROSHARD_DEVICE", "cpu", 1);
  succeeds(command + " --steps 12 --out cpu");
  ::unsetenv("ZEROSHARD_DEVICE");
  const std::string printed = succeeds(command + " --steps 6 --out gpu -n 8 --async-save");
  for (int rank = 0; rank < 8; ++rank)
    EXPECT_TRUE(has_all(printed, {text("Rank ", rank, " of 8 on cuda:", rank)}));
  EXPECT_GT(counts().collectives, 6 * 3);
  succeeds(command + " --steps 12 --out gpu -n 3 --resume");
  EXPECT_THAT(losses("gpu"), testing::Pointwise(testing::DoubleNear(1e-4), losses("cpu")));
  EXPECT_EQ(losses("gpu").size(), 12);
  succeeds("consolidate gpu model.safetensors");
}

TEST_F(SimulatedGpus, TheLibrarysThreadsStayOffOtherRanksGpus) {
  on_ranks(2, [] {
    const auto net = build(make_net);
    Engine engine(net, Config());
    // The watchdog's thread queries and destroys the events that this forward pass's gathers
    // record.
    net->loss({});
    std::this_thread::sleep_for(std::chrono::seconds(1));
    engine.save_checkpoint(scratch() / "run", {.asynchronous = true});
    std::thread([&] { train(engine, *net, 1); }).join();
  });
}

TEST_F(SimulatedGpus, OffloadedWeightsNeedNoMemoryForTheHostsLead) {
  on_ranks(2, [] {
    const Config config = config_of(3, "", kOffload + R"("stage3_prefetch_bucket_size": 0,)");
    const auto model = build(
        [] {
          return bag([](Bag& m) {
            for (int i = 0; i < 32; ++i) m.add(text("w", i), torch::eye(127));
          });
        },
        config);
    const Engine engine(model, config);
    const torch::NoGradGuard no_grad;
    Tensor x = data({1, 127}, 0);
    at::accelerator::resetPeakStats(device().index());
    for (const Tensor& weight : model->parameters()) x = x.mm(weight);
    // Unlike the allocated bytes, the active ones include those that wait to be reused.
    const auto stats = at::accelerator::getDeviceStats(device().index());
    EXPECT_LT(stats.active_bytes[0].peak, 2 * 127 * 127 * sizeof(float));
  });
}

TEST_F(SimulatedGpus, PeakMemoryIncludesWhatWaitsToBeReused) {
  on_ranks(1, [] {
    const Engine engine(build(make_net), Config());
    const SideStream side(device());
    for (int i = 0; i < 8; ++i) {
      const Tensor values = torch::ones({1 << 18}, device());
      side.run([&] {
        values.record_stream(current_stream(device()));
        values.sum();
      });
    }
    EXPECT_GE(engine.stats().peak_memory_bytes, 8 << 20);
  });
}

TEST_F(SimulatedGpus, EveryGroupIsConnectedBeforeItsFirstCollective) {
  on_ranks(4, [] {
    const Config config = config_of(3, "", R"("mics_shard_size": 2,)");
    const auto net = build(make_net, config);
    Engine engine(net, config);
    // Connecting a group blocks the host, and nothing else in a forward pass does. So a host
    // synchronization here means that a group connected late.
    const Tensor input = data({2, 5}, 0);
    const int64_t before = rank() == 0 ? counts().host_syncs : 0;
    net->up(input);
    if (rank() == 0) {
      EXPECT_EQ(counts().host_syncs, before);
    }
    Mesh().any(true);
  });
}

TEST_F(SimulatedGpus, ARankFailsIfItExitsWithACollectiveThatNoPeerJoins) {
  const auto ended = run_ranks(2, [] {
    Mesh().any(true);
    // The sum is only queued, so the rank reaches its end without an error.
    const Together unannounced;
    Group& all = Mesh().impl().groups(device()).all;
    if (rank() == 1) all.all_reduce(data({3}, 0), "a lone sum").wait();
  });
  EXPECT_EQ(ended[1].code, 1);
  EXPECT_TRUE(has_all(ended[1].output, {"rank 0 exited", "a lone sum"}));
}

TEST_F(SimulatedGpus, RanksThatShareAGpuTalkThroughTheHost) {
  on_ranks(3, [] {
    ::setenv("CUDA_VISIBLE_DEVICES", "5,6", 1);
    for (const std::string& offload : {std::string(), kOffload})
      expect_twin(make_net, net_loss, config_of(3, kAdamW, offload));
  });
  EXPECT_EQ(counts().collectives, 0);
}

/// Returns a tensor that raises the GPU's allocated memory to `bytes`.
Tensor fill_the_gpu(int64_t bytes) {
  const int64_t used = at::accelerator::getDeviceStats(device().index()).allocated_bytes[0].current;
  return torch::empty({bytes - used}, torch::dtype(torch::kByte).device(device()));
}

TEST_F(SimulatedGpus, RunningOutOfMemoryInADestructorDoesNotEndTheProcess) {
  constexpr int64_t kCapacity = 32 << 20;
  const auto on_small_gpus = [&](const std::function<void()>& body) {
    on_ranks(2, [&] {
      ::setenv("ZEROSHARD_SIMULATOR_MEMORY", text(kCapacity).c_str(), 1);
      body();
    });
    EXPECT_TRUE(has_all(take_faults(), {"out of device memory"}));
  };
  on_small_gpus([] {
    // The ZeroInit destructor allocates this parameter's shard, so that it can free the full
    // tensor.
    Tensor filler = fill_the_gpu(kCapacity - (1 << 20));
    const auto model =
        build([] { return bag([](Bag& m) { m.add("w", torch::arange(2'000'001.0)); }); });
    EXPECT_ERROR(shard(model), "out of memory");
    filler.reset();
    EXPECT_TRUE(same((*model)["w"], torch::arange(2'000'001.0)));
  });
  on_small_gpus([] {
    // The Engine destructor copies each persistent parameter's shard out of the full tensor.
    const auto net = build(make_net);
    const StateDict before = whole(net);
    Tensor filler;
    {
      const Engine engine(net, config_of(3, "", R"("stage3_param_persistence_threshold": 60,)"));
      filler = fill_the_gpu(kCapacity);
    }
    filler.reset();
    EXPECT_TRUE(same(whole(net), before));
  });
}

TEST_F(SimulatedGpus, TimingAStepWaitsForTheGpu) {
  on_ranks(1, [] {
    const auto net = build(make_net);
    Engine engine(net, config_of(2, R"("wall_clock_breakdown": true,)"));
    engine.backward(net->loss({}));
    ASSERT_TRUE(engine.step().times);
    // The update was queued after the step's last read, so only the timer can have waited for it.
    EXPECT_TRUE(Fence(device()).is_over());
  });
}

TEST_F(SimulatedGpus, PinnedMemoryIsWithinATenthOfThePlan) {
  training();
  // Every matrix is a little larger than a power of two.
  write("odd.json",
        R"({"model_type": "llama", "vocab_size": 520, "hidden_size": 136, "intermediate_size": 250,
      "num_hidden_layers": 24, "num_attention_heads": 2})");
  const std::string flags =
      " --model odd.json --seq-len 4 --precision bf16 --offload all --batch-size 2 "
      "--micro-batch-size 1";
  const auto planned = json::parse(stdout_of("plan --json --device cuda" + flags))
                           .at("peak")
                           .at("pinned_bytes")
                           .to_number<double>();
  write("tokens.bin", std::string(4096, 1));
  succeeds("train --data tokens.bin --val-fraction 0 --steps 1 --out run" + flags);
  EXPECT_NEAR(static_cast<double>(counts().peak_pinned_bytes) / planned, 1, 0.1);
}

TEST_F(SimulatedGpus, AnOutdatedDriverIsNamed) {
  const std::string printed = on_ranks(1, [] {
    ::setenv("CUDA_VISIBLE_DEVICES", "", 1);
    ::setenv("ZEROSHARD_SIMULATOR_DRIVER", "12080", 1);
    ::unsetenv("ZEROSHARD_DEVICE");
    EXPECT_TRUE(device().is_cpu());
  });
  EXPECT_TRUE(has_all(printed, {"CUDA 13", "driver supports only CUDA 12.8"}));
}

TEST_F(SimulatedGpus, AGatherIsNeverRecordedInACudaGraph) {
  on_ranks(2, [] {
    const auto net = build(make_net);
    const Engine engine(net, Config());
    ::setenv("ZEROSHARD_SIMULATOR_CAPTURES", "1", 1);
    EXPECT_ERROR(net->loss({}), "CUDA graph", "embed.weight");
  });
}

}  // namespace
}  // namespace zeroshard::test
