// Tensor parallelism and hybrid sharding.

#include <torch/csrc/autograd/autograd.h>

#include <zeroshard/models.h>

#include "support/twin.h"

namespace zeroshard::test {
namespace {

using models::LanguageModel;
using models::ModelConfig;

/// An odd vocabulary, inner sizes that nothing divides, and heads for 2, 3 or 4 ranks.
ModelConfig odd_model(bool llama, double dropout = 0) {
  if (llama) {
    return ModelConfig::from_json(R"({"model_type": "llama", "vocab_size": 31, "hidden_size": 48,
        "intermediate_size": 13, "num_hidden_layers": 1, "num_attention_heads": 24, "num_key_value_heads": 12,
        "attention_bias": true, "pad_token_id": 20, "initializer_range": 0.2})");
  }
  return ModelConfig::from_json(
      text(R"({"model_type": "gpt2", "vocab_size": 31, "n_positions": 7, "n_embd": 24,
      "n_inner": 13, "n_layer": 2, "n_head": 12, "initializer_range": 0.2, "attn_pdrop": )",
           dropout, R"(, "embd_pdrop": )", dropout, R"(, "resid_pdrop": )", dropout, "}"));
}

std::shared_ptr<LanguageModel> build_on(const Mesh& mesh, const ModelConfig& model,
                                        const Config& config = Config(), uint64_t seed = 1) {
  return models::as<LanguageModel>(
      build([&] { return models::from_config(model); }, config, {.mesh = mesh}, seed));
}

Tensor words(int64_t seed) { return (data({2, 6}, seed).abs() * 100).to(torch::kLong) % 31; }

Tensor language_loss(nn::Module& model, Turn turn) {
  const Tensor tokens = words(turn.seed());
  return dynamic_cast<LanguageModel&>(model).loss(tokens, tokens.roll(1, 1));
}

std::vector<double> train_language(Engine& engine, LanguageModel& model, int steps) {
  std::vector<double> all;
  for (int i = 0; i < steps; ++i) {
    engine.backward(
        language_loss(model, {static_cast<int>(engine.steps()), 0, engine.mesh().data_rank()}));
    all.push_back(engine.step().loss);
  }
  return all;
}

std::string shards_over(int ranks) { return text(R"("mics_shard_size": )", ranks, ","); }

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

RANKS_TEST(TensorParallel, LargeSlicesAreExactAndNeverWhole, 4) {
  const auto make = [] {
    return bag([](Bag& m) {
      m.register_module("fused", ColumnParallelLinear(nn::Linear(301, 3 * 467),
                                                      ParallelLinearOptions{.fused = 3}));
      m.register_module("rows", RowParallelLinear(nn::Linear(2501, 303)));
    });
  };
  const InitOptions split{.mesh = Mesh({2})};
  EXPECT_TRUE(same(Engine(build(make, Config(), split), Config()).state_dict(),
                   whole(build(make, Config(), {.mesh = Mesh::solo()}))));
  const MemoryMeter memory;
  const auto large =
      build([] { return RowParallelLinear(nn::Linear(8192, 16384)); }, Config(), split);
  shard(large);
  EXPECT_NEAR(memory.peak(), 512.0 / 4, 32);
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

RANKS_TEST(TensorParallel, CrossEntropyInPiecesEqualsTheWhole, 1) {
  // More logits than are kept for backward, so that some pieces are computed again.
  const Tensor hidden = data({1100, 3}, 1).requires_grad_();
  const Tensor weight = data({17001, 3}, 2).requires_grad_();
  Tensor targets = torch::arange(1100, device()) * 37 % 17001;
  targets = targets.masked_fill(targets % 5 == 0, -100);
  // In fp64, since some BLAS builds round fp32 sums of this length by more than the tolerance.
  const Tensor expected = torch::cross_entropy_loss(
      torch::linear(hidden.to(torch::kDouble), weight.to(torch::kDouble)), targets);
  const Tensor loss = linear_cross_entropy(hidden, weight, targets);
  EXPECT_TRUE(close(loss, expected));
  const auto ours = torch::autograd::grad({loss}, {hidden, weight});
  const auto theirs = torch::autograd::grad({expected}, {hidden, weight});
  for (const size_t i : {0, 1}) EXPECT_TRUE(close(ours[i], theirs[i], 1e-7));
  // On a real GPU this is a device-side assert, after which nothing more can run.
  if (device().is_cpu() || simulated()) {
    EXPECT_ERROR(linear_cross_entropy(hidden, weight, targets.abs() + 17000),
                 "outside the vocabulary");
  }
}

RANKS_TEST(TensorParallel, DropoutIsSharedOnCopiesAndPrivateOnSlices, 2) {
  const Mesh mesh({2});
  const auto run = [&](bool recomputes,
                       const std::function<void(Engine&, LanguageModel&)>& before) {
    const auto model = build_on(mesh, odd_model(false, 0.3));
    model->set_activation_checkpointing(recomputes);
    torch::manual_seed(rank());
    Engine engine(model, config_of(3, kAdamW));
    before(engine, *model);
    EXPECT_TRUE(agreed(model->forward(words(0))));
    EXPECT_FALSE(same(model->forward(words(0)), model->forward(words(0))));
    train_language(engine, *model, 2);
    return engine.state_dict();
  };
  const StateDict expected = run(false, [](Engine& engine, LanguageModel& model) {
    train_language(engine, model, 2);
    engine.save_checkpoint(scratch() / "run");
  });
  EXPECT_TRUE(close(
      run(true, [](Engine& engine, LanguageModel& model) { train_language(engine, model, 2); }),
      expected));
  EXPECT_TRUE(same(
      run(false, [](Engine& engine, LanguageModel&) { engine.load_checkpoint(scratch() / "run"); }),
      expected));

  const auto mask = [] { return torch::dropout(torch::ones({256}, device()), 0.5, true); };
  const auto own_mask = [&] {
    const SliceRandomness own(mesh);
    return mask();
  };
  EXPECT_FALSE(agreed(own_mask()));
  EXPECT_FALSE(same(own_mask(), own_mask()));
  EXPECT_TRUE(agreed(mask()));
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
  // On a real GPU this is a device-side assert, after which nothing more can run.
  if (device().is_cpu() || simulated()) {
    EXPECT_ERROR(language_loss(*model, {.rank = rank()}), "different targets", "data_rank");
  }
  const Tensor unsplit = model->named_parameters()["transformer.ln_f.bias"];
  engine.backward(language_loss(*model, {}) + rank() * unsplit.sum());
  EXPECT_ERROR(engine.step(), "different gradients", "data_rank");
  EXPECT_ERROR(ZeroInit(config_of(3, "", shards_over(3))), "mics_shard_size",
               "2 data-parallel ranks");
}

RANKS_TEST(Hybrid, ShardsWithinAGroupAndTrainsAsTheTwinDoes, 4) {
  for (const auto& row : combinations({3, 2})) {
    const Config config =
        config_of(1 + row[0], kAdamW, shards_over(2) + (row[1] == 1 ? kOffload : ""));
    expect_twin(make_net, net_loss, config);
  }
  const auto layer = build([] { return nn::Linear(5, 6); }, config_of(3, "", shards_over(2)));
  EXPECT_TRUE(same(local_shard(layer->weight), whole(layer->weight).view({2, 15})[rank() % 2]));
}

TEST(MeshCheckpoint, LoadsAtAnyDegreeAndConsolidatesUnsplit) {
  struct Layout {
    int ranks, degree, shards;
  };
  const std::array<Layout, 5> layouts{{{4, 2, 2}, {1, 1, 1}, {3, 3, 1}, {4, 1, 2}, {4, 2, 1}}};
  const auto everything = [](Engine& engine, const nn::Module& model) {
    StateDict state = engine.state_dict();
    for (const auto& item : model.named_parameters())
      state.insert(item.key() + "/moment", engine.optimizer_state(item.value())["exp_avg"]);
    return state;
  };
  for (int from = 0; from < std::ssize(layouts); ++from) {
    const fs::path folder = scratch() / text(from);
    const auto job = [&](int index, bool saves) {
      SCOPED_TRACE(text(from, " to ", index));
      const Layout layout = layouts.at(index);
      on_ranks(layout.ranks, [&] {
        const Config config =
            config_of(index == 4 ? 0 : 3 - index % 3, kAdamW, shards_over(layout.shards));
        const ModelConfig shape = odd_model(from == 4);
        const auto model = build_on(Mesh({layout.degree}), shape, config, saves ? 1 : 2);
        Engine engine(model, config);
        if (saves) {
          train_language(engine, *model, 2);
          engine.save_checkpoint(folder, {.model_config = shape.json()});
          const StateDict state = everything(engine, *model);
          if (rank() == 0) torch::save(state.values(), (folder / "expected").string());
          if (rank() == 0) consolidate(folder, folder / "model");
          Mesh().any(true);
          EXPECT_TRUE(same(whole(models::from_pretrained(folder / "model")), engine.state_dict()));
          return;
        }
        std::vector<double> progress;
        engine.load_checkpoint(folder, {.progress = [&](int64_t done, int64_t total) {
                                 progress.push_back(static_cast<double>(done) / total);
                               }});
        EXPECT_TRUE(std::ranges::is_sorted(progress) && progress.size() > 2 &&
                    progress.back() == 1);
        std::vector<Tensor> expected;
        torch::load(expected, (folder / "expected").string(), torch::kCPU);
        for (size_t i = 0; const auto& item : everything(engine, *model))
          EXPECT_TRUE(same(item.value(), expected.at(i++))) << item.key();
        Engine loaded(
            models::from_pretrained(folder / "model", {.build = {.init = {.mesh = engine.mesh()}}}),
            config);
        EXPECT_TRUE(same(loaded.state_dict(), engine.state_dict()));
      });
    };
    job(from, true);
    for (int step = 1; step <= (full() ? 5 : 2); ++step) job((from + step) % 5, false);
  }
}

}  // namespace
}  // namespace zeroshard::test
