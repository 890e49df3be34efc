#include <numeric>
#include <random>

#include "comm/process_groups.h"
#include "parameter/sharded_parameter.h"
#include "support/stack.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Engine, PrefetchIsLearnedAndCoalescesNeighbours, 2) {
  const auto model = build([] {
    return bag([](Bag& m) {
      for (int i = 0; i < 200; ++i) m.add(text("w", i), torch::ones({9}));
    });
  });
  Engine engine(model, config_of(3, "", kNothingPersistent));
  std::vector<int64_t> counts;
  for (int step = 0; step < 3; ++step) {
    const int64_t before = collectives();
    Tensor x = data({9}, 0);
    for (const Tensor& w : model->parameters()) {
      x = x * w;
      if (step > 0) {
        EXPECT_GT(engine.stats().gathered_bytes, 0);
      }
    }
    engine.backward(x.sum());
    engine.step();
    counts.push_back(collectives() - before);
  }
  EXPECT_GT(counts[0], 350);
  EXPECT_LT(counts[2], 30);
}

RANKS_TEST(RunTime, ALayerMayBeSkippedOnSomeSteps, 3) {
  expect_twin_at_every_stage([](Stack& m, Turn turn) {
    return m.loss(turn, turn.step % 2 == 1 ? std::vector{0, 2, 3} : std::vector{0, 1, 2, 3});
  });
}

RANKS_TEST(RunTime, EvaluationBetweenStepsChangesNothing, 3) {
  expect_twin_at_every_stage([](Stack& m, Turn turn) {
    for (int i = 0; turn.step == 3 && i < 3; ++i) {
      const torch::NoGradGuard no_grad;
      m.loss({}, {0, 1});
    }
    return m.loss(turn, {0, 1, 2, 3});
  });
}

RANKS_TEST(RunTime, GatheredWeightsStayWithinThePrefetchWindow, 2) {
  const auto model = build([] { return std::make_shared<Stack>(16, 1024); });
  Engine engine(model, config_of(3, "", R"("stage3_prefetch_bucket_size": 2e6,)"));
  std::vector<int> order(16);
  std::iota(order.begin(), order.end(), 0);
  for (int step = 0; step < 2; ++step) {
    engine.backward(model->run(data({1, 1024}, 0), order).sum());
    engine.step();
  }
  Mesh().impl().groups(device()).pool->trim();
  const MemoryMeter meter;
  const Tensor loss = model->run(data({1, 1024}, 0), order).sum();
  // Of 64 MiB of weights, only the 8 MB prefetch window, one weight beyond the window and the
  // weight in use may be gathered at once.
  EXPECT_LE(meter.peak(), 8 + 4 + 4 + 2);
  EXPECT_LE(engine.stats().gathered_bytes, 12 << 20);
}

/// Twenty vectors of 99 elements. If `tied`, the first has a second name.
std::shared_ptr<Bag> make_chain(bool tied) {
  return bag([&](Bag& m) {
    for (int i = 0; i < 20; ++i) m.add(text("w", i), torch::rand({99}) + 0.5);
    if (tied) m.add("again", m["w0"]);
  });
}

Tensor run_chain(const Tensors& weights, int seed = 0) {
  Tensor x = data({99}, seed).requires_grad_();
  for (const Tensor& weight : weights) x = (x * weight).tanh();
  return x.sum();
}

bool is_gathered(const Tensor& weight) {
  return ShardedParameter::of(weight)->padded_unsharded().defined();
}

std::string limits(int64_t window, int64_t live, int64_t distance) {
  return text(kNothingPersistent, R"("stage3_prefetch_bucket_size": )", window, ",",
              live < 0 ? "" : text(R"("stage3_max_live_parameters": )", live, ","),
              distance < 0 ? "" : text(R"("stage3_max_reuse_distance": )", distance, ","));
}

/// How many vectors of the chain the third update gathers.
int64_t gathers_per_update(const std::string& zero_keys, int micro_batches = 1, bool tied = false) {
  const auto model = build([&] { return make_chain(tied); });
  Engine engine(
      model,
      config_of(3,
                text(R"("train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": )",
                     micro_batches, ","),
                zero_keys));
  int64_t sent = 0;
  for (int i = 0; i < 3 * micro_batches; ++i) {
    if (i == 2 * micro_batches) sent = 0;
    const int64_t before = engine.stats().bytes_sent;
    engine.backward(run_chain(model->parameters()));
    sent += engine.stats().bytes_sent - before;
    engine.step();
  }
  EXPECT_EQ(engine.stats().gathered_bytes, 0);
  // On three ranks, a gather or a reduction of one vector sends two chunks of 33 floats.
  return sent / (int64_t{2} * 33 * 4) - int64_t{20} * micro_batches;
}

RANKS_TEST(Prefetcher, TheLastLayersAndATiedWeightAreKept, 3) {
  // By default there is room for the window of four vectors, one more, and the tied one.
  EXPECT_EQ(gathers_per_update(limits(4 * 99, -1, -1)), 40 - 5);
  EXPECT_EQ(gathers_per_update(limits(4 * 99, -1, -1), 1, /*tied=*/true), 40 - 6);
  EXPECT_EQ(gathers_per_update(limits(0, -1, -1), 1, /*tied=*/true), 41);

  const auto model = build([] { return make_chain(false); });
  Engine engine(model, config_of(3, "", limits(4 * 99, -1, -1)));
  const Tensors weights = model->parameters();
  engine.backward(run_chain(weights));
  engine.step();
  run_chain(weights);
  for (size_t i = 0; i < weights.size(); ++i) EXPECT_EQ(is_gathered(weights[i]), i >= 15) << i;
}

// The last vector of forward is always held for backward, since no other is used in between.
RANKS_TEST(Prefetcher, MemoryBuysTrafficDownToOneGatherForEachUpdate, 3) {
  for (const int64_t kept : {0, 7, 13, 20})
    EXPECT_EQ(gathers_per_update(limits(2 * 99, kept * 99, -1)), 40 - std::max<int64_t>(kept, 1));
  // The n-th vector from the end is used again after 2 (n - 1) others.
  EXPECT_EQ(gathers_per_update(limits(0, -1, 10 * 99)), 40 - 6);
  EXPECT_EQ(gathers_per_update(limits(0, 3 * 99, 10 * 99)), 40 - 1 - 3);
  EXPECT_EQ(gathers_per_update(limits(0, 7 * 99, -1), 4), 8 * 20 - 4 - 7 * 7);
  EXPECT_EQ(gathers_per_update(limits(2 * 99, 1e9, 1e9), 4), 20);
}

RANKS_TEST(Prefetcher, AnyLimitsHoldAndChangeNoBitForAnyOrderOfUses, 3) {
  const auto run = [](int seed, int64_t window, int64_t live, int64_t distance) {
    const auto model = build([] { return make_chain(false); });
    Engine engine(model, config_of(3, kAdamW + kTwoMicroBatches, limits(window, live, distance)));
    const Tensors all = model->parameters();
    std::mt19937 random(seed);
    Tensors order;
    for (int turn = 0; turn < 12; ++turn) {
      // An order lasts for a few micro-batches, so that it is first learned and then wrong.
      if (turn % 5 == 0) order.assign(5 + random() % 30, {});
      for (Tensor& weight : order) {
        if (!weight.defined()) weight = all[random() % all.size()];
      }
      Tensor x = data({99}, turn + rank());
      for (const Tensor& weight : order) {
        x = (x * weight).tanh();
        EXPECT_LE(engine.stats().gathered_bytes, 4 * (live + weight.numel()));
      }
      engine.backward(x.sum());
      EXPECT_LE(engine.stats().gathered_bytes, 4 * live);
      if (engine.step().applied) {
        EXPECT_EQ(engine.stats().gathered_bytes, 0);
      }
    }
    return engine.state_dict();
  };
  std::mt19937 random(0);
  const auto up_to = [&](int64_t most) { return static_cast<int64_t>(random() % most); };
  for (int seed = 0; seed < 8; ++seed) {
    const int64_t window = up_to(900);
    const int64_t live = up_to(3000);
    const int64_t distance = up_to(6000);
    SCOPED_TRACE(limits(window, live, distance));
    const StateDict expected = run(seed, 0, 0, 0);
    EXPECT_TRUE(same(run(seed, window, live, distance), expected));
    if (seed < 2) {
      EXPECT_TRUE(same(run(seed, window, 1e9, 1e9), expected));
    }
  }
}

}  // namespace
}  // namespace zeroshard::test
