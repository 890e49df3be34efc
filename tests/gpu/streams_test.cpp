// These tests train in ways whose order of operations a GPU's streams and threads could change.
// They also run on the CPU, where there is only one stream.

#include <thread>

#include "gpu/simulated.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Streams, CollectivesKeepTheirOrderWhenPartOfTheLossIsOnTheHost, 2) {
  const auto make = [] {
    return bag(
        [](Bag& m) { m.add("a", torch::full({5}, 0.5)), m.add("b", torch::full({5}, 0.7)); });
  };
  const auto slow_on = [](int slow_rank, const Tensor& tensor) {
    tensor.register_hook([slow_rank](const Tensor&) {
      if (rank() == slow_rank) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    });
    return tensor;
  };
  const auto loss = [&](Bag& m, Turn /*turn*/) {
    const Tensor on_device = slow_on(1, m["b"].square().tanh()).sum();
    return on_device + slow_on(0, m["a"].square().cpu().tanh()).sum().to(device());
  };
  expect_twin(make, loss,
              config_of(3, kSgd, kNothingPersistent + R"("stage3_prefetch_bucket_size": 0,)"),
              {.steps = 2, .sgd = true});
}

/// Runs every other layer on a second stream, with the waits that plain LibTorch needs for that.
struct TwoStreams : nn::Module {
  TwoStreams() {
    for (int i = 0; i < 7; ++i) layers.push_back(register_module(text(i), nn::Linear(5, 5)));
  }

  Tensor loss(Turn turn) {
    Tensor x = data({2, 5}, turn.seed());
    const auto use_here = [&] {
      if (x.is_cuda()) x.record_stream(current_stream(device()));
    };
    for (size_t i = 0; i < layers.size(); ++i) {
      const auto apply = [&] {
        use_here();
        // The backward pass reaches the end of this guard while it runs a node on the other stream.
        const GatheredParameters guard(i == 4 ? layers[i]->parameters() : Tensors());
        x = layers[i](x).tanh();
      };
      i % 2 == 0 ? apply() : side.run(apply).block_stream();
    }
    return x.sin().mean();
  }

  SideStream side{device()};
  std::vector<nn::Linear> layers;
};

RANKS_TEST(Streams, AModelMayRunPartOfItselfOnAnotherStream, 1, 3) {
  const std::string batch =
      R"("train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2,)";
  for (const auto& [stage, prefetch] : {std::pair{1, 0}, {3, 0}, {3, 40}, {3, 1000}}) {
    for (const std::string& offload : {std::string(), kOffload}) {
      const std::string keys = text(
          offload, R"("reduce_bucket_size": 1, "stage3_prefetch_bucket_size": )", prefetch, ",");
      SCOPED_TRACE(text("stage ", stage, ", ", keys));
      expect_twin([] { return std::make_shared<TwoStreams>(); }, std::mem_fn(&TwoStreams::loss),
                  config_of(stage, kSgd + batch, keys), {.steps = 2, .sgd = true});
    }
  }
}

RANKS_TEST(Streams, AnEngineMayEndWhileOffloadedWeightsAreOnTheirWay, 1, 2) {
  const Config config =
      config_of(3, "", kOffload + kNothingPersistent + R"("stage3_prefetch_bucket_size": 1e6,)");
  const auto model = build(
      [] {
        return bag([](Bag& m) {
          // The first three parameters are too large to share a gather.
          for (const int64_t size : {600'001, 600'003, 600'005, 7, 9})
            m.add(text("w", size), torch::ones({size}));
        });
      },
      config);
  for (const size_t used : {1, 3}) {
    Engine engine(model, config);
    const auto sum_of_first = [&](size_t count) {
      Tensor sum = torch::zeros({}, device());
      for (size_t i = 0; i < count; ++i) sum = sum + model->parameters()[i].mean();
      return sum;
    };
    engine.backward(sum_of_first(5));
    engine.step();
    SideStream(device()).run([&] { sum_of_first(used); }).block_stream();
    EXPECT_GT(engine.stats().gathered_bytes, 0);
  }
  EXPECT_TRUE(close(model->parameters()[1], torch::full({600'003}, 1 - 2e-3), 1e-4));
}

RANKS_TEST(Streams, AStepMayFollowAForwardPassOverOffloadedWeights, 1, 2) {
  const Config config = config_of(3, kSgd, kOffload);
  const auto run = [&](bool evaluates) {
    const auto net = build(make_net, config);
    Engine engine(net, config);
    const StateDict start = engine.state_dict();
    const Tensor input = data({2, 5}, 0);
    // load_state_dict and step overwrite the shards on the host, while the forward pass before each
    // may still be uploading them.
    if (evaluates) net->up(input);
    engine.load_state_dict(start);
    engine.backward(net->loss({}));
    if (evaluates) net->up(input);
    engine.step();
    return engine.state_dict();
  };
  EXPECT_TRUE(same(run(true), run(false)));
}

RANKS_TEST(Streams, TheHostMayUseOffloadedStateRightAfterAPassOrAStep, 1, 2) {
  const auto run = [](const std::string& offload) {
    const Config config = config_of(3, kSgd, offload);
    const auto net = build(make_net, config);
    Engine engine(net, config);
    const StateDict start = engine.local_state_dict();
    StateDict results;
    engine.backward(net->loss({}));
    results.insert("gradient", engine.gradient(net->up->weight));
    engine.backward(net->loss({}));
    net->up->zero_grad(/*set_to_none=*/false);
    results.insert("norm", torch::tensor(engine.step().gradient_norm));
    // The step may still be uploading the masters that this call overwrites.
    StateDict on_host;
    for (const auto& item : start)
      on_host.insert(item.key(), torch::full(item.value().sizes(), 0.25));
    engine.load_local_state_dict(on_host);
    results.update(engine.state_dict());
    return results;
  };
  const StateDict expected = run("");
  EXPECT_TRUE(close(run(kOffloads[1]), expected));
  EXPECT_TRUE(close(run(kOffload), expected));
}

RANKS_TEST(Streams, ARehearsalGathersOffloadedWeightsAndMayAbandonThem, 1) {
  ::setenv("ZEROSHARD_REHEARSE", "1/3", 1);
  const Config config = config_of(3, kSgd, kOffload + R"("stage3_prefetch_bucket_size": 1000,)");
  const auto net = build(make_net, config);
  Engine engine(net, config);
  EXPECT_TRUE(std::isfinite(train(engine, *net, 3).back()));
  net->embed->weight.sum();
  EXPECT_GT(engine.stats().gathered_bytes, 0);
}

}  // namespace
}  // namespace zeroshard::test
