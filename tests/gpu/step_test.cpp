// What a training step costs on GPUs, in counts that the simulator keeps. docs/performance.md
// quotes the figures that these tests print.

#include <iostream>

#include <zeroshard/models.h>

#include "comm/process_groups.h"
#include "config/plan.h"
#include "gpu/simulated.h"
#include "support/mixture.h"
#include "support/program.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

// The model is Llama 8B with both sides of every matrix divided by 64.
constexpr int64_t kShrink = int64_t{64} * 64;
constexpr ModelSizes kLlama8b{.total = 8'030'261'248, .largest_untied = int64_t{128256} * 4096};
constexpr int64_t kLargest = kLlama8b.largest_untied / kShrink;

models::ModelConfig small_llama(int layers) {
  return models::ModelConfig::from_json(text(
      R"({"model_type": "llama", "vocab_size": 2004, "hidden_size": 64, "intermediate_size": 224,
      "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": )",
      layers, "}"));
}

/// The default sizes for Llama 8B on a GPU, shrunk like the model.
struct Sizes {
  TrainingPlan plan = make_plan(Config().settings(), {}, 8);
  int64_t bucket = plan.bucket_elements(kLlama8b.total, /*on_cpu=*/false) / kShrink;
  int64_t window = plan.gather_limits(kLlama8b, /*on_cpu=*/false).window / kShrink;

  Config config(const std::string& zero_keys, const std::string& keys = "") const {
    return config_of(3, keys + R"("bf16": {"enabled": true},)",
                     text(zero_keys, R"("reduce_bucket_size": )", bucket,
                          R"(, "stage3_prefetch_bucket_size": )", window, ","));
  }
};

class SimulatedStep : public OnSimulator {
 protected:
  /// What `work` adds to rank 0's counts. The other ranks' results mean nothing.
  static Counts cost_of(const std::function<void()>& work) {
    const Counts before = counts();
    work();
    const Counts after = counts();
    return {after.collectives - before.collectives,
            after.launches - before.launches,
            after.host_syncs - before.host_syncs,
            after.peak_bytes,
            after.overlapped_collectives - before.overlapped_collectives,
            after.overlapped_copies - before.overlapped_copies};
  }

  struct Job {
    Job(const Config& config, int layers)
        : model(models::as<models::LanguageModel>(
              models::from_config(small_llama(layers), {.config = config}))),
          engine(model, config) {
      for (int i = 0; i < 2; ++i) step();
    }
    void backward() { engine.backward(model->weighted_loss(tokens, tokens)); }
    void step() {
      for (int64_t i = 0; i < engine.accumulation_steps(); ++i) {
        backward();
        engine.step();
      }
    }

    Tensor tokens = torch::arange(8).view({1, 8}) * (rank() + 1);  // On the host.
    std::shared_ptr<models::LanguageModel> model;
    Engine engine;
  };

  /// The launches and the peak activations of the model by itself, in forward and backward.
  static std::pair<int64_t, double> cost_of_plain_model(const Tensor& tokens, int layers) {
    const auto plain = models::as<models::LanguageModel>(models::from_config(small_llama(layers)));
    plain->to(device(), torch::kBFloat16);
    plain->loss(tokens, tokens);
    const MemoryMeter meter;
    Tensor loss;
    double activations = 0;
    const Counts cost = cost_of([&] {
      loss = plain->loss(tokens, tokens);
      activations = meter.peak();
      loss.backward();
    });
    return {cost.launches, activations};
  }
};

TEST_F(SimulatedStep, ALayerOfExpertsWaitsOnceInForwardAndNeverInBackward) {
  on_ranks(4, [] {
    for (const std::string& offload : {std::string(), kOffload}) {
      const Config config = config_of(3, experts_over(2), offload);
      const auto net = build([] { return std::make_shared<Mixture>(); }, config);
      Engine engine(net, config);
      const Tensor tokens = data({7, 5}, rank());
      for (int step = 0; step < 3; ++step) {
        Tensor loss;
        const Counts forward = cost_of([&] { loss = net->layer(1, net->layer(0, tokens)).sum(); });
        const Counts backward = cost_of([&] { engine.backward(loss); });
        engine.step();
        if (rank() != 0 || step == 0) continue;
        EXPECT_EQ(forward.host_syncs, 2);
        EXPECT_EQ(backward.host_syncs, 0);
      }
    }
  });
}

TEST_F(SimulatedStep, Llama8bTakesFewCollectivesAndLaunchesAndOneHostWait) {
  struct Layout {
    const char* name;
    std::string keys;
    // The first gather, the last reduction, the exchange before the update, and the gather of the
    // persistent vectors after it.
    int64_t exposed;
    int64_t copies_per_parameter;
  };
  // Under hybrid sharding, the last reduction has two collectives.
  const std::vector<Layout> layouts{{"stage 3", "", 4, 0},
                                    {"hybrid sharding", shards_over(4), 5, 0},
                                    {"optimizer offload", kOffloads[1], 4, 2},
                                    {"full offload", kOffload, 4, 3}};
  std::cout << on_ranks(8, [&] {
    for (const Layout& layout : layouts) {
      SCOPED_TRACE(layout.name);
      Job job(Sizes().config(layout.keys), 32);
      Counts passes{};
      Counts update{};
      const Counts step = cost_of([&] {
        passes = cost_of([&] { job.backward(); });
        update = cost_of([&] { EXPECT_TRUE(job.engine.step().applied); });
      });
      if (rank() != 0) continue;
      const int64_t own_launches = step.launches - cost_of_plain_model(job.tokens, 32).first;
      const int64_t exposed = step.collectives - step.overlapped_collectives;
      std::cout << layout.name << ": " << step.collectives << " collectives, " << exposed
                << " not overlapped, " << step.host_syncs << " host waits, " << own_launches
                << " own launches, " << update.launches << " in the update, "
                << step.overlapped_copies << " overlapped copies\n";
      EXPECT_LE(step.collectives, 100);
      EXPECT_EQ(exposed, layout.exposed);
      EXPECT_EQ(passes.host_syncs, 0);
      EXPECT_EQ(update.host_syncs, 1);
      // One copy of each of the 226 matrices would break this limit. FSDP2 needs at least 163: two
      // for each of its 65 gathers, and one for each of its 33 reductions.
      const int64_t parameters = 291;
      const bool offloads = layout.copies_per_parameter > 0;
      EXPECT_LT(own_launches, offloads ? 250 + layout.copies_per_parameter * parameters : 163);
      // All gradients but those of the last bucket go to the host while backward runs.
      const int64_t overlapped_per_parameter = offloads ? layout.copies_per_parameter - 1 : 0;
      EXPECT_GE(step.overlapped_copies, overlapped_per_parameter * (parameters - 10));
    }
  });
}

TEST_F(SimulatedStep, Llama8bTakesAsFewCollectivesWhereNcclDoesNotCoalesce) {
  ::setenv("ZEROSHARD_SIMULATOR_NCCL", "nccl2", 1);
  std::cout << on_ranks(full() ? 8 : 3, [] {
    for (const char* keys : {"", R"("communication_data_type": "bf16",)"}) {
      Job job(Sizes().config("", keys), 32);
      const Counts step = cost_of([&] { job.step(); });
      if (rank() != 0) continue;
      std::cout << "nccl2: " << step.collectives << " collectives, "
                << step.launches - cost_of_plain_model(job.tokens, 32).first << " own launches\n";
      EXPECT_LE(step.collectives, 100);
      EXPECT_EQ(step.collectives - step.overlapped_collectives, 4);
      EXPECT_EQ(step.host_syncs, 1);
    }
  });
}

TEST_F(SimulatedStep, PackedCollectivesTrainLikeTheTwin) {
  ::setenv("ZEROSHARD_SIMULATOR_NCCL", "nccl2", 1);
  on_ranks(4, [] {
    for (const std::string& keys : {std::string(), shards_over(2), kOffload})
      expect_twin(make_net, net_loss, config_of(3, kAdamW, keys));
    expect_twin(make_net, net_loss, config_of(1, kAdamW + kTwoMicroBatches));
  });
}

TEST_F(SimulatedStep, GuardedAndHeldBlocksOverlapAsEagerOnesDo) {
  on_ranks(2, [] {
    const Config config =
        config_of(3, kSgd, R"("reduce_bucket_size": 500, "stage3_prefetch_bucket_size": 1000,)");
    const auto cost_under = [&](const auto& guard_of) {
      const nn::ModuleList blocks = build(
          [] {
            nn::ModuleList made;
            for (int i = 0; i < 8; ++i)
              made->push_back(nn::Sequential(nn::Linear(16, 16), nn::Linear(16, 16)));
            return made;
          },
          config);
      Engine engine(blocks, config);
      const Tensor input = data({3, 16}, rank());
      const auto step = [&] {
        Tensor x = input;
        for (const auto& block : *blocks) {
          [[maybe_unused]] const auto guard = guard_of(block);
          x = block->as<nn::Sequential>()->forward(x);
        }
        engine.backward(x.sum());
        engine.step();
      };
      step(), step(), step();
      return cost_of(step);
    };
    const Counts eager = cost_under([](const auto&) { return std::optional<int>(); });
    const Counts guarded = cost_under([](const auto& block) { return GatheredParameters(block); });
    const Counts held = cost_under([](const auto& block) { return HoldWeights(block); });
    if (rank() != 0) return;
    for (const Counts& cost : {guarded, held}) {
      EXPECT_EQ(cost.host_syncs, eager.host_syncs);
      EXPECT_LE(cost.collectives - cost.overlapped_collectives,
                eager.collectives - eager.overlapped_collectives);
    }
  });
}

TEST_F(SimulatedStep, SixteenBitGradientsHaveThePeersTrafficAndTheErrorOfFp32) {
  std::cout << on_ranks(8, [] {
    constexpr int64_t kCount = 10'007;
    const auto term_of = [](int source) { return data({kCount, 2}, source).to(torch::kBFloat16); };
    Tensor exact = torch::zeros({kCount, 2}, torch::kDouble);
    for (int source = 0; source < world_size(); ++source)
      exact += term_of(source).cpu() / world_size();
    const auto measure = [&](const std::string& name, const std::string& keys) {
      const Config config = config_of(2, R"("bf16": {"enabled": true},)" + keys);
      const auto model =
          build([] { return bag([](Bag& module) { module.add("w", torch::ones({kCount, 2})); }); },
                config);
      Engine engine(model, config);
      const Group& ranks = Mesh().impl().groups(device()).shard;
      const int64_t before = ranks.bytes_sent();
      engine.backward(((*model)["w"] * term_of(rank())).sum());
      const int64_t sent = ranks.bytes_sent() - before;
      const auto error =
          ((engine.gradient((*model)["w"]).cpu() - exact).norm() / exact.norm()).item<double>();
      std::cout << name << ": " << sent << " bytes, a relative error of " << error << '\n';
      return std::pair(sent, error);
    };
    const auto ours = measure("the default", "");
    const auto wide = measure("fp32", R"("communication_data_type": "fp32",)");
    const auto peers = measure("bf16", R"("communication_data_type": "bf16",)");
    EXPECT_EQ(ours.first, peers.first);
    EXPECT_EQ(2 * ours.first, wide.first);
    EXPECT_LT(std::max(ours.second, wide.second), 1e-7);
    EXPECT_GT(peers.second, 1e-3);
  });
}

TEST_F(SimulatedStep, AccumulationAddsNoHostWait) {
  on_ranks(4, [] {
    for (const std::string& keys : {std::string(), shards_over(2), kOffloads[1], kOffload}) {
      Job job(Sizes().config(keys, kTwoMicroBatches), 2);
      const Counts step = cost_of([&] { job.step(); });
      if (rank() == 0) {
        EXPECT_EQ(step.host_syncs, 1) << keys;
      }
    }
  });
}

TEST_F(SimulatedStep, TheUpdateHasTheSameLaunchesForAnyNumberOfParameters) {
  on_ranks(2, [] {
    const auto launches = [](int layers) {
      Job job(Sizes().config(""), layers);
      job.backward();
      return cost_of([&] { job.engine.step(); }).launches;
    };
    const int64_t few = launches(1);
    const int64_t many = launches(12);
    if (rank() != 0) return;
    EXPECT_EQ(many, few);
    EXPECT_LE(many, 12);
  });
}

TEST_F(SimulatedStep, MemoryIsTheModelStateTheActivationsAndAFixedWindow) {
  const int layers = full() ? 32 : 3;
  on_ranks(full() ? 8 : 3, [&] {
    const Sizes sizes;
    const MemoryMeter start;
    Job job(sizes.config(""), layers);
    const double at_rest = start.now();
    std::vector<double> peaks;
    for (int step = 0; step < 100; ++step) {
      const MemoryMeter meter;
      job.step();
      peaks.push_back(meter.peak());
      ASSERT_EQ(start.now(), at_rest);
    }
    EXPECT_THAT(peaks, testing::Each(peaks.front()));
    // docs/training.md states this window. The gradient shards are fp32, and twice the weights'
    // size.
    const int64_t gathered = 2 * (sizes.window + 2 * kLargest);
    const int64_t unreduced = (2 + 4) * (sizes.bucket + kLargest);
    const auto allowed =
        static_cast<double>(2 * job.engine.stats().weight_bytes + gathered + unreduced);
    EXPECT_LE(peaks.front(), cost_of_plain_model(job.tokens, layers).second + allowed / (1 << 20));
  });
}

TEST_F(SimulatedStep, AnAsynchronousSaveDoesNotWaitForItsCopies) {
  on_ranks(2, [] {
    const auto waits = [](int layers) {
      Job job(Sizes().config(""), layers);
      return cost_of([&] {
               job.engine.save_checkpoint(scratch() / text("run", layers), {.asynchronous = true});
               job.engine.wait_for_checkpoint();
             })
          .host_syncs;
    };
    // The ranks' checks take a few exchanges, and the writing thread waits once for all the copies.
    const int64_t few = waits(1);
    const int64_t many = waits(6);
    if (rank() != 0) return;
    EXPECT_EQ(many, few);
    EXPECT_LE(many, 8);
  });
}

TEST_F(SimulatedStep, TheTrainCommandWaitsOnceInEachStep) {
  const auto waits = [](int steps) {
    succeeds(text(training(), " -n 2 --steps ", steps, " --out run", steps));
    const int64_t count = counts().host_syncs;
    for (const auto& entry : fs::directory_iterator(scratch())) {
      if (entry.path().filename().string().starts_with("counts-")) fs::remove(entry);
    }
    return count;
  };
  const int64_t before = waits(3);
  EXPECT_EQ(waits(8) - before, 5);
}

TEST_F(SimulatedStep, APlainLoopWithClippingCostsWhatAnEnginesStepDoes) {
  on_ranks(2, [] {
    const Config config = Sizes().config("");
    Counts usual{};
    {
      Job job(config, 4);
      usual = cost_of([&] { job.step(); });
    }
    const auto model =
        models::as<models::LanguageModel>(models::from_config(small_llama(4), {.config = config}));
    Optimizer optimizer(model, torch::optim::AdamW(model->parameters()), config);
    const Tensor tokens = torch::arange(8).view({1, 8});
    const auto step = [&] {
      model->loss(tokens, tokens).backward();
      // This is what Python's clip_grad_norm_ does. LibTorch's also reads the norm on the host.
      Tensors gradients;
      for (const Tensor& parameter : model->parameters()) gradients.push_back(parameter.grad());
      const Tensor norm = torch::stack(at::_foreach_norm(gradients)).norm();
      at::_foreach_mul_(gradients, (0.1 / norm).clamp_max(1));
      optimizer.step();
      optimizer.zero_grad();
    };
    step(), step();
    const Counts plain = cost_of(step);
    EXPECT_NEAR(optimizer.last_step().gradient_norm, 0.1, 1e-3);
    if (rank() != 0) return;
    EXPECT_EQ(plain.collectives, usual.collectives);
    EXPECT_EQ(plain.host_syncs, 1);
    EXPECT_LT(plain.launches, usual.launches + 25);
    EXPECT_LT(plain.peak_bytes, usual.peak_bytes * 1.01);
  });
}

}  // namespace
}  // namespace zeroshard::test
