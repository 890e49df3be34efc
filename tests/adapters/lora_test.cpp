#include "base/json.h"
#include "support/checkpoints.h"
#include "support/large.h"

namespace zeroshard::test {
namespace {

void write_base(const std::string& name, bool llama, uint64_t seed = 1) {
  models::save_pretrained(*build_on(Mesh(), wide_model(llama), Config(), seed), scratch() / name);
}

std::shared_ptr<LanguageModel> adapted(const std::string& base, const Config& config,
                                       const Mesh& mesh = Mesh(),
                                       const LoraOptions& options = {.rank = 3}) {
  auto model = models::as<LanguageModel>(
      models::from_pretrained(scratch() / base, {{config, {.mesh = mesh}}}));
  torch::manual_seed(7);
  add_lora(model, options);
  return model;
}

Tensor logits_of(LanguageModel& model) { return model.forward(words(5)).detach(); }

/// Uses each weight in a product, in a transposed product, and in another operation.
struct Uses : nn::Module {
  static Tensor apply(const Tensor& w, const Tensor& x) {
    return torch::linear(x, w).tanh().matmul(w).sum() + w.slice(0, 1, 4).square().sum() +
           torch::cat({w, w}).mean();
  }
  nn::Linear layer = register_module("layer", nn::Linear(nn::LinearOptions(5, 7).bias(false)));
};

RANKS_TEST(Lora, EveryOperationSeesTheSumAndTrainsOnlyTheAdapter, 1, 3) {
  for (int stage = 0; stage <= 3; ++stage) {
    const auto model = build([] { return std::make_shared<Uses>(); });
    add_lora(model, {.rank = 2, .alpha = 3});
    Engine engine(model, config_of(stage, kSgd));
    EXPECT_LE(engine.stats().optimizer_bytes, 4 * 2 * (5 + 7));
    const StateDict start = engine.state_dict();
    const Tensor a = start["layer.lora_A.weight"].clone().requires_grad_();
    const Tensor b = start["layer.lora_B.weight"].clone().requires_grad_();
    torch::optim::SGD sgd({a, b}, torch::optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.01));
    for (int step = 0; step < 3; ++step) {
      engine.backward(Uses::apply(model->layer->weight, data({2, 5}, step)));
      engine.step();
      sgd.zero_grad();
      Uses::apply(start["layer.weight"] + 1.5 * b.mm(a), data({2, 5}, step)).backward();
      nn::utils::clip_grad_norm_({a, b}, 1);
      sgd.step();
    }
    const StateDict end = engine.state_dict();
    EXPECT_TRUE(close(end["layer.lora_A.weight"], a.detach()));
    EXPECT_TRUE(close(end["layer.lora_B.weight"], b.detach()));
    EXPECT_TRUE(same(model->layer->weight.detach().clone(), start["layer.weight"]));
  }
}

RANKS_TEST(Lora, SplitAndRecomputedModelsTrainLikeWholeOnes, 2) {
  for (const bool llama : {true, false}) {
    write_base("base", llama);
    const Config config = config_of(3, kSgd);
    const auto split = adapted("base", config, Mesh({2}));
    const auto alone = adapted("base", config, Mesh::solo());
    split->set_activation_checkpointing(true);
    Engine first(split, config);
    Engine second(alone, config);
    train_language(first, *split, 3);
    train_language(second, *alone, 3);
    EXPECT_TRUE(close(first.state_dict(), second.state_dict()));
    second.load_checkpoint(first.save_checkpoint(scratch() / "run"));
  }
}

RANKS_TEST(Lora, ACheckpointNamesItsBaseAndRefusesAnother, 3) {
  write_base("base", true);
  write_base("other", true, 2);
  for (const char* format : {"none", "nf4"}) {
    const Config config = config_of(3, kAdamW + small_window(format));
    const auto model = adapted("base", config);
    Engine engine(model, config);
    train_language(engine, *model, 2);
    const fs::path saved = engine.save_checkpoint(scratch() / format);
    const json::value manifest = json::parse(inspect_checkpoint(saved));
    EXPECT_EQ(manifest.at("version"), format == std::string("none") ? 2 : 3);
    for (const auto& [name, tensor] : manifest.at("tensors").as_object())
      EXPECT_THAT(std::string(name), testing::HasSubstr("lora_"));

    const auto resumed = adapted("base", config);
    Engine second(resumed, config);
    second.load_checkpoint(saved);
    EXPECT_EQ(train_language(second, *resumed, 2), train_language(engine, *model, 2));
    const Config other_job =
        config_of(2, kAdamW + R"("bf16": {"enabled": true},)" + small_window("int8"));
    Engine other(adapted("base", other_job), other_job);
    const std::string error = error_of([&] { other.load_checkpoint(saved); });
    EXPECT_TRUE(format == std::string("none") ? error.empty() : has_all(error, {"--quantize nf4"}))
        << error;
    EXPECT_NO_THROW(other.load_checkpoint(saved, {.weights_only = true}));
    EXPECT_ERROR(Engine(adapted("other", config), config).load_checkpoint(saved), "/base",
                 "other values");
    EXPECT_ERROR(Engine(adapted("base", config, Mesh(), {.rank = 3, .alpha = 1}), config)
                     .load_checkpoint(saved),
                 "alpha 6");
  }
}

RANKS_TEST(Lora, AdaptersAreExportedLoadedAndMerged, 2) {
  for (const bool llama : {true, false}) {
    const fs::path folder = scratch() / text(llama);
    write_base("base", llama);
    const Config config = config_of(3, kAdamW);
    const auto model = adapted("base", config);
    Engine engine(model, config);
    const Tensor before = logits_of(*model);
    train_language(engine, *model, 2);
    const Tensor expected = logits_of(*model);
    EXPECT_FALSE(close(before, expected, 1e-2));
    engine.save_checkpoint(folder / "run", {.model_config = model->config().json()});
    models::save_pretrained(*model, folder / "adapters");
    models::save_pretrained(*model, folder / "merged", {.merge = true});
    const auto load = [](const fs::path& path) {
      return models::as<LanguageModel>(models::from_pretrained(path, {{Config()}}));
    };
    EXPECT_TRUE(close(logits_of(*load(folder / "merged")), expected, 1e-4));
    EXPECT_TRUE(close(logits_of(*load(folder / "run")), expected, 1e-4));
    const auto again = load(scratch() / "base");
    load_lora(again, folder / "adapters");
    EXPECT_TRUE(same(logits_of(*again), expected));

    EXPECT_ERROR(consolidate(folder / "run", scratch() / "base", {.merge = true}),
                 "overwrite the input");
    EXPECT_ERROR(
        consolidate(folder / "run", folder / "x", {.merge = true, .base = folder / "merged"}),
        "same values");
    EXPECT_ERROR(consolidate(folder / "run", folder / "merged"), "holds a whole model");
    Mesh().any(false);
  }
}

RANKS_TEST(Lora, ARandomBaseIsSavedWithTheAdapters, 2) {
  const Config config = config_of(3, kAdamW + small_window("nf4"));
  const auto run = [&](uint64_t seed) {
    const auto model = build_on(Mesh(), wide_model(true), config, seed);
    add_lora(model);
    Engine engine(model, config);
    seed == 1 ? engine.save_checkpoint(scratch() / "run")
              : engine.load_checkpoint(scratch() / "run").path;
    return logits_of(*model);
  };
  const Tensor expected = run(1);
  EXPECT_TRUE(same(run(2), expected));
}

RANKS_TEST(Lora, MistakesAreRefused, 2) {
  const auto model = build_on(Mesh(), wide_model(false));
  EXPECT_ERROR(add_lora(model, {.targets = {"c_attn", "proj"}}), "[proj]", "c_proj");
  EXPECT_ERROR(add_lora(model, {.targets = {"lm_head"}}), "lm_head", "tied");
  EXPECT_ERROR(add_lora(model, {.rank = 0}), "rank");
  EXPECT_TRUE(model->parameters().front().requires_grad());
  add_lora(model, {.targets = {"c_attn"}});
  EXPECT_ERROR(add_lora(model), "already");
  model->named_parameters()["transformer.h.0.attn.c_attn.weight"].set_requires_grad(true);
  EXPECT_ERROR(Engine(model, Config()), "c_attn.weight", "adapter");
}

RANKS_TEST(Lora, TheCheckpointOfVersion2StillOpens, 1, 3) {
  // The fixture names its base by a relative path.
  fs::current_path(fixture("checkpoint-v2"));
  const Config config = config_of(3, kAdamW);
  const auto model = models::as<LanguageModel>(models::from_pretrained("base", {{config}}));
  add_lora(model, {.rank = 2});
  Engine engine(model, config);
  EXPECT_EQ(engine.load_checkpoint("run").steps, 2);
  const auto expected = models::as<LanguageModel>(models::from_pretrained("merged", {{config}}));
  const auto merged = models::as<LanguageModel>(models::from_pretrained("run", {{config}}));
  EXPECT_TRUE(close(logits_of(*model), logits_of(*expected)));
  EXPECT_TRUE(close(whole(merged), whole(expected)));
  EXPECT_EQ(engine
                .optimizer_state(
                    model->named_parameters()["transformer.h.0.mlp.c_fc.lora_B.weight"])["step"]
                .item<int>(),
            2);
}

RANKS_TEST(Lora, AnAdapterThatCouldNotTrainAsAskedIsAnError, 2) {
  const auto error_with = [](double dropout,
                             const std::function<Tensor(const Tensor&, const Tensor&)>& use) {
    const auto model =
        build([] { return nn::Sequential(nn::Linear(5, 5), nn::Linear(5, 5), nn::Linear(5, 5)); });
    add_lora(model, {.rank = 2, .dropout = dropout});
    Engine engine(model, config_of(2));
    // Looking at the frozen values of a layer that is never used is no fault.
    model->named_parameters()["2.weight"].detach().norm();
    const Tensor x = model->ptr<nn::LinearImpl>(0)->forward(data({2, 5}, rank()));
    return error_of([&] { engine.backward(use(x, model->named_parameters()["1.weight"]).sum()); });
  };
  const auto einsum = [](const Tensor& x, const Tensor& w) {
    return torch::einsum("bi,oi->bo", {x, w});
  };
  EXPECT_EQ(error_with(0, einsum), "");
  EXPECT_TRUE(has_all(error_with(0.1, einsum), {"1.weight", "dropout"}));
  EXPECT_TRUE(
      has_all(error_with(0, [](const Tensor& x, const Tensor& w) { return x.mm(w.data()); }),
              {"1.weight", "never train"}));
  EXPECT_TRUE(
      has_all(error_with(0, [](const Tensor& x, const Tensor& w) { return x.mm(w.detach() * 2); }),
              {"1.weight", "never train"}));
}

RANKS_TEST(Lora, ACheckpointOutlivesTheRunThatItsFrozenWeightsCameFrom, 2) {
  const auto first = build(make_net);
  save_checkpoint(first, scratch() / "run", {.tag = "early"});
  const auto net = build(make_net, Config(), {}, 2);
  load_weights(net, scratch() / "run");
  add_lora(net, {.rank = 2, .targets = {"up"}});
  save_checkpoint(net, scratch() / "tuned");
  save_checkpoint(build(make_net, Config(), {}, 3), scratch() / "run",
                  {.tag = "late", .keep_last = 1});
  const auto merged = build(make_net, Config(), {}, 4);
  load_weights(merged, scratch() / "tuned");
  EXPECT_TRUE(same(whole(merged), whole(first)));
}

}  // namespace
}  // namespace zeroshard::test
