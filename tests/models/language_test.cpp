#include "models/tiny_models.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Models, LanguageModelsTrainAsTheirTwinsDoWithOrWithoutRecomputing, 3) {
  for (const ModelConfig& config :
       {tiny_gpt2(), tiny_llama(), tiny_llama().with(R"({"tie_word_embeddings": true})")}) {
    for (const bool recomputes : {false, true}) {
      const auto loss = [&](LanguageModel& model, Turn turn) {
        model.set_activation_checkpointing(recomputes && info(model.parameters()[0]));
        return model.loss(tokens(7, turn.seed()), tokens(7, turn.seed() + 5));
      };
      expect_twin([&] { return as<LanguageModel>(from_config(config)); }, loss, config_of(3, kSgd),
                  {.sgd = true});
    }
  }
}

RANKS_TEST(Models, RanksGenerateToDifferentLengthsWithACache, 3) {
  for (const ModelConfig& config : {tiny_gpt2(), tiny_llama()}) {
    const auto plain = as<LanguageModel>(saved(config, "model"));
    const auto model = as<LanguageModel>(from_pretrained(scratch() / "model", {.build = kSharded}));
    const torch::NoGradGuard no_grad;
    const Tensor prompt = tokens(3, rank()).narrow(0, 0, 1);
    const int64_t length = std::array{2, 5, 9}.at(rank());
    Tensor expected = prompt;
    for (int i = 0; i < length; ++i)
      expected = torch::cat({expected, plain->forward(expected).select(1, -1).argmax(1, true)}, 1);
    EXPECT_TRUE(same(torch::tensor(model->generate(prompt, {.max_new_tokens = length})[0]),
                     expected[0].slice(0, 3)));

    // The number of collectives depends on the longest sequence that any rank generates, and not on
    // the rank's own token limit.
    const auto cost = [&](const GenerateOptions& options) {
      const int64_t before = collectives();
      model->generate(prompt, options);
      return collectives() - before;
    };
    EXPECT_EQ(cost({.max_new_tokens = length}), cost({.max_new_tokens = 9}));
    EXPECT_EQ(cost({.max_new_tokens = 50, .stop_tokens = {expected[0][3].item<int64_t>()}}),
              cost({.max_new_tokens = 1}));
    EXPECT_EQ(
        model->generate(prompt, {.max_new_tokens = 40, .temperature = 1, .top_k = 5})[0].size(),
        40);

    KvCache cache;
    plain->forward(expected.slice(1, 0, 2), {.cache = &cache});
    EXPECT_TRUE(close(plain->forward(expected.slice(1, 2), {.cache = &cache}),
                      plain->forward(expected).slice(1, 2)));
  }
}

RANKS_TEST(Models, GeneratingLeavesEachSubmodulesModeAlone, 1) {
  const auto model = as<LanguageModel>(from_config(tiny_gpt2(), kSharded));
  model->named_modules()["transformer.h"]->eval();
  model->generate(tokens(3, 0), {.max_new_tokens = 1});
  for (const auto& item : model->named_modules())
    EXPECT_EQ(item.value()->is_training(), !item.key().starts_with("transformer.h")) << item.key();
}

RANKS_TEST(Models, ATiedEmbeddingsGradientNeedsNoSecondTable, 2) {
  // Only on the CPU does the embedding have a sparse gradient.
  ::setenv("ZEROSHARD_DEVICE", "cpu", 1);
  const auto model = as<LanguageModel>(
      from_config(tiny_gpt2().with(R"({"vocab_size": 200001, "n_embd": 128})"), kSharded));
  Engine engine(model, Config());
  const Tensor batch = tokens(2, rank());
  for (int step = 0; step < 2; ++step) {
    engine.backward(model->loss(batch, batch));
    engine.step();
  }
  // The table has 98 MiB. The pool already holds its gathered copy, so only half a table, for the
  // gradient's shard, is new.
  const MemoryMeter meter;
  engine.backward(model->loss(batch, batch));
  EXPECT_LT(meter.peak(), 80);
}

}  // namespace
}  // namespace zeroshard::test
