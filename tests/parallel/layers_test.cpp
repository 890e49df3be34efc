#include <zeroshard/models.h>

#include "support/language.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

TEST(TensorParallel, ASplitModelStartsAndTrainsAsTheUnsplitOne) {
  const std::array<std::pair<int, int>, 3> layouts{{{2, 2}, {4, 2}, {3, 3}}};
  for (const auto& row : combinations({3, 4, 2, 2, 2})) {
    SCOPED_TRACE(listing(row));
    on_ranks(layouts.at(row[0]).first, [&] {
      const ModelConfig shape = odd_model(row[2] == 1);
      const Config config = config_of(
          row[1],
          kSgd + R"("train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2,)",
          row[3] == 1 ? kOffload : "");
      const auto model = build_on(Mesh({layouts.at(row[0]).second}), shape, config);
      model->set_activation_checkpointing(row[4] == 1);
      Engine engine(model, config);
      const StateDict unsplit = whole(build_on(Mesh::solo(), shape));
      EXPECT_TRUE(same(engine.state_dict(), unsplit));
      const auto twin = models::as<LanguageModel>(models::from_config(shape));
      assign(twin, unsplit);
      twin->to(device());
      EXPECT_TRUE(close(language_loss(*model, {}), language_loss(*twin, {})));
      expect_same_training(engine, *model, *twin, language_loss, {.sgd = true});
      EXPECT_TRUE(close(model->forward(words(9)), twin->forward(words(9)), 1e-4));
      EXPECT_EQ(model->generate(words(9), {.max_new_tokens = 3}),
                twin->generate(words(9), {.max_new_tokens = 3}));
    });
  }
}

/// A user's model, made of the public layers.
struct SplitNet : nn::Module {
  Tensor loss(Turn turn) {
    const Tensor tokens = words(turn.seed());
    const Tensor logits = head(down(up(table(tokens)).tanh()));
    const Tensor targets = tokens.roll(1, 1).masked_fill(tokens < 5, -100);
    if (mesh.tensor_size() == 1)
      return torch::cross_entropy_loss(logits.flatten(0, 1), targets.flatten());
    return vocab_parallel_cross_entropy(logits, targets, 31, mesh);
  }

  Mesh mesh = ZeroInit::current_mesh();
  VocabParallelEmbedding table =
      register_module("table", VocabParallelEmbedding(nn::Embedding(31, 5)));
  ColumnParallelLinear up = register_module("up", ColumnParallelLinear(nn::Linear(5, 11)));
  RowParallelLinear down = register_module("down", RowParallelLinear(nn::Linear(11, 5)));
  ColumnParallelLinear head = register_module("head", ColumnParallelLinear(nn::Linear(5, 31)));
};

RANKS_TEST(TensorParallel, ThePublicLayersTrainAsPlainOnesDo, 2, 4) {
  for (const bool bf16 : {false, true}) {
    const Config config =
        config_of(3, text(kSgd, R"("bf16": {"enabled": )", bf16 ? "true" : "false", "},"));
    const auto model =
        build([] { return std::make_shared<SplitNet>(); }, config, {.mesh = Mesh({2})});
    Engine engine(model, config);
    SplitNet twin;
    expect_same_training(
        engine, *model, twin,
        [](nn::Module& net, Turn turn) { return dynamic_cast<SplitNet&>(net).loss(turn); },
        {.sgd = true, .dtype = bf16 ? torch::kBFloat16 : torch::kFloat});
  }
}

RANKS_TEST(TensorParallel, MistakesAreExplained, 2) {
  EXPECT_ERROR(Mesh({3}), "degree is 3", "2 ranks");
  EXPECT_ERROR(build_on(Mesh({2}), odd_model(false).with(R"({"n_head": 3})")), "n_head",
               "2 does not divide 3");
  EXPECT_ERROR(build_on(Mesh({2}), odd_model(true).with(R"({"num_key_value_heads": 3})")),
               "num_key_value_heads");
  const auto layer =
      build([] { return ColumnParallelLinear(nn::Linear(4, 6)); }, Config(), {.mesh = Mesh({2})});
  EXPECT_ERROR(nn::init::orthogonal_(layer->weight), "before it is split");
  const auto alike = [] {
    ColumnParallelLinear wide(nn::Linear(400, 600));
    wide->weight.detach().copy_(torch::randn_like(wide->weight));
    return wide;
  };
  EXPECT_ERROR(shard(build(alike, Config(), {.mesh = Mesh({2})})), "all slices alike");
  const auto model = build_on(Mesh({2}), odd_model(false));
  Engine engine(model, Config());
  // On a real GPU this error is a device-side assert, after which the process cannot use the GPU.
  if (device().is_cpu() || simulated()) {
    EXPECT_ERROR(language_loss(*model, {.rank = rank()}), "different targets", "data_rank");
  }
  const Tensor unsplit = model->named_parameters()["transformer.ln_f.bias"];
  engine.backward(language_loss(*model, {}) + rank() * unsplit.sum());
  EXPECT_ERROR(engine.step(), "different gradients", "data_rank");
  EXPECT_ERROR(ZeroInit(config_of(3, "", shards_over(3))), "mics_shard_size",
               "2 data-parallel ranks");
}

}  // namespace
}  // namespace zeroshard::test
