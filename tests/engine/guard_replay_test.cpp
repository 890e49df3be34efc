#include "support/stack.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(RunTime, AHeadCalledUnevenlyWorksInsideAGuard, 3) {
  expect_twin_at_every_stage([](Stack& m, Turn turn) {
    Tensor x = m.run(data({3, 5}, turn.seed()), {0, 1});
    const GatheredParameters guard(m.layers[2]);
    return m.run(x, std::vector(turn.rank + 1, 2)).square().mean();
  });
}

// Layers 1 to 4 are experts. No rank uses layer 4, and rank 2 uses no expert at all.
Tensor route(Stack& m, const Tensor& x, int rank) {
  const GatheredParameters guard({m.layers[1]->weight, m.layers[1]->bias, m.layers[2]->weight,
                                  m.layers[2]->bias, m.layers[3]->weight, m.layers[3]->bias,
                                  m.layers[4]->weight, m.layers[4]->bias});
  return rank < 2 ? m.run(x, {1 + rank}) + m.run(x, {2 + rank}) : x;
}

RANKS_TEST(RunTime, ExpertsChosenByRankTrainInsideAGuard, 2, 3) {
  const auto make = [] { return std::make_shared<Stack>(6); };
  for (const int stage : {2, 3}) {
    for (const bool recomputes : {false, true}) {
      SCOPED_TRACE(text("stage ", stage, " recomputes ", recomputes));
      const auto loss = [&](Stack& m, Turn turn) {
        const auto block = [&m, turn](const Tensor& x) {
          return route(m, m.run(x, {0}), turn.rank);
        };
        Tensor x = m.run(data({3, 5}, turn.seed()), {5, 1});
        for (int i = 0; i < 2; ++i) x = recomputes ? recompute(block, x) : block(x);
        return m.run(x, {5}).square().mean();
      };
      expect_twin(make, loss, config_of(stage, kAdamW, kSmallBuckets));
    }
  }
}

RANKS_TEST(RunTime, AGuardMayStayOpenThroughBackward, 2) {
  const auto model = build(make_stack);
  Engine engine(model, config_of(3, "", kSmallBuckets));
  {
    const GatheredParameters guard({model->layers[1]->weight, model->layers[1]->bias});
    engine.backward(model->loss({}, rank() == 0 ? std::vector{0, 1, 2} : std::vector{0, 2}));
  }
  EXPECT_GT(engine.gradient(model->layers[1]->weight).norm().item<double>(), 0);
  EXPECT_TRUE(engine.step().applied);
}

struct Recurrent : nn::Module {
  Tensor loss(Turn turn) {
    const int64_t length = 3 + (2 * turn.rank + 3 * turn.step) % 7;
    Tensor x = embed(data({length, 2, 4}, turn.seed()));
    x = std::get<0>(rnn(std::get<0>(gru(x))));
    const auto packed =
        nn::utils::rnn::pack_padded_sequence(x, torch::tensor({length, int64_t{2}}));
    return std::get<0>(lstm->forward_with_packed_input(packed)).data().square().mean();
  }
  nn::Linear embed = register_module("embed", nn::Linear(4, 4));
  nn::GRU gru =
      register_module("gru", nn::GRU(nn::GRUOptions(4, 5).num_layers(2).bidirectional(true)));
  nn::RNN rnn = register_module("rnn", nn::RNN(10, 3));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(3, 5));
};

RANKS_TEST(RunTime, RecurrentLayersTakeOtherLengthsOnEachRank, 3) {
  for (const std::string& keys : {std::string(), kSmallBuckets})
    expect_twin([] { return std::make_shared<Recurrent>(); }, std::mem_fn(&Recurrent::loss),
                config_of(3, kSgd, keys), {.steps = 8, .sgd = true});
}

}  // namespace
}  // namespace zeroshard::test
