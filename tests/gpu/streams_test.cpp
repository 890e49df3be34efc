// Training whose order a GPU's streams and threads could change. On the CPU each has one stream.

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
  expect_twin(make, loss, config_of(3, kSgd, R"("stage3_prefetch_bucket_size": 0,)"),
              {.steps = 2, .sgd = true});
}

/// Runs its middle layer on a second stream, with the waits that plain LibTorch needs for that.
struct Forked : nn::Module {
  Tensor loss(Turn turn) {
    const Tensor x = first(data({2, 5}, turn.seed()));
    Tensor aside;
    const Fence done = side.run([&] {
      if (x.is_cuda()) x.record_stream(current_stream(device()));
      aside = middle(x).tanh();
    });
    const Tensor beside = last(x);
    done.block_stream();
    if (aside.is_cuda()) aside.record_stream(current_stream(device()));
    return (aside * beside).sin().mean();
  }

  SideStream side{device()};
  nn::Linear first = register_module("first", nn::Linear(5, 7));
  nn::Linear middle = register_module("middle", nn::Linear(7, 3));
  nn::Linear last = register_module("last", nn::Linear(7, 3));
};

RANKS_TEST(Streams, AModelMayRunPartOfItselfOnAnotherStream, 1, 3) {
  for (const char* prefetch : {"0", "1000"}) {
    for (const std::string& offload : {std::string(), kOffload}) {
      const std::string keys = text(offload, R"("stage3_prefetch_bucket_size": )", prefetch, ",");
      SCOPED_TRACE(keys);
      expect_twin([] { return std::make_shared<Forked>(); }, std::mem_fn(&Forked::loss),
                  config_of(3, kSgd, keys), {.sgd = true});
    }
  }
}

RANKS_TEST(Streams, AnEngineMayEndWhileOffloadedWeightsAreOnTheirWay, 1, 2) {
  const Config config = config_of(3, "", kOffload + R"("stage3_prefetch_bucket_size": 1e6,)");
  const auto model = build(
      [] {
        return bag([](Bag& m) {
          // The first three are too large to share a gather.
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
    sum_of_first(used);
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
    // The host overwrites the shards that this pass is still uploading.
    if (evaluates) net->up(input);
    engine.load_state_dict(start);
    engine.backward(net->loss({}));
    if (evaluates) net->up(input);
    engine.step();
    return engine.state_dict();
  };
  EXPECT_TRUE(same(run(true), run(false)));
}

}  // namespace
}  // namespace zeroshard::test
