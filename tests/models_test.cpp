#include <zeroshard/models.h>

#include "parameter/managed_storage.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

using namespace models;  // NOLINT(google-build-using-namespace)

ModelConfig tiny_vit() {
  return ModelConfig::from_json(
      R"({"model_type": "vit", "image_size": 8, "patch_size": 4, "num_hidden_layers": 1,
      "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 16, "initializer_range": 0.2})");
}
ModelConfig tiny_gpt2() {
  return ModelConfig::from_json(
      R"({"model_type": "gpt2", "vocab_size": 32, "n_positions": 16, "n_embd": 8, "n_layer": 1,
      "n_head": 2, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "bos_token_id": 1, "initializer_range": 0.3})");
}
ModelConfig tiny_llama() {
  return ModelConfig::from_json(
      R"({"model_type": "llama", "vocab_size": 31, "hidden_size": 24, "intermediate_size": 13,
      "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 16, "initializer_range": 0.3})");
}
ModelConfig classifier(int labels) {
  return tiny_vit().with(
      text(R"({"architectures": ["ViTForImageClassification"], "num_labels": )", labels, "}"));
}
const BuildOptions kSharded{.config = Config()};

Tensor tokens(int64_t length, int64_t seed) {
  return (data({2, length}, seed).abs() * 100).to(torch::kLong) % 31;
}

/// A plain model, which rank 0 has saved under `name`.
template <typename Make>
auto saved(const Make& make, const std::string& name) {
  torch::manual_seed(7);
  auto model = make();
  Mesh().any(true);
  if (rank() == 0) save_pretrained(*model, scratch() / name);
  Mesh().any(true);
  model->to(device());
  return model;
}
std::shared_ptr<Model> saved(const ModelConfig& config, const std::string& name) {
  return saved([&] { return from_config(config); }, name);
}

RANKS_TEST(Models, TheVitPoolerTakesTheFirstPosition, 2) {
  const auto vit = as<Vit>(from_config(tiny_vit(), kSharded));
  const StateDict weights = whole(vit);
  const Tensor hidden = vit->forward(data({2, 3, 8, 8}, 0));
  EXPECT_TRUE(close(vit->pool(hidden),
                    torch::linear(hidden.select(1, 0).cpu(), weights["pooler.dense.weight"],
                                  weights["pooler.dense.bias"])
                        .tanh()));
}

RANKS_TEST(Models, AnEncoderDecoderLoadsUnderNestedScopesFromOneFolderOrTwo, 1, 2, 3) {
  const auto reference = saved(
      [] {
        const auto encoder = std::make_shared<Vit>(tiny_vit());
        return std::make_shared<VisionEncoderDecoder>(
            encoder, std::make_shared<Gpt2>(tiny_gpt2().with(R"({"add_cross_attention": true})")));
      },
      "pair");
  if (rank() == 0) {
    save_pretrained(*reference->encoder(), scratch() / "encoder");
    save_pretrained(*reference->decoder(), scratch() / "decoder");
    save_weights(reference, scratch() / "pickled/pytorch_model.bin");
    write("pickled/config.json", reference->config().json());
  }
  Mesh().any(true);
  const Tensor images = data({2, 3, 8, 8}, 0);
  for (const bool own_scope : {false, true}) {
    for (const std::string source : {"pair", "pickled", "two folders"}) {
      const auto scope = own_scope ? std::make_unique<ZeroInit>() : nullptr;
      const auto model =
          source == "two folders"
              ? VisionEncoderDecoder::from_pretrained(scratch() / "encoder", scratch() / "decoder",
                                                      {.build = kSharded})
              : as<VisionEncoderDecoder>(from_pretrained(
                    scratch() / source,
                    {.build = source == "pair" && own_scope ? BuildOptions() : kSharded}));
      for (const auto& parameter : model->named_parameters())
        EXPECT_TRUE(info(parameter.value())) << parameter.key();
      EXPECT_TRUE(close(model->forward(images, tokens(5, 0)),
                        reference->forward(images, tokens(5, 0)), 1e-6))
          << source;
    }
  }
}

RANKS_TEST(Models, AFrozenBf16EncoderTrainsBesideAnFp32DecoderWithFreshCrossAttention, 2) {
  saved(tiny_vit().with(R"({"hidden_size": 12})"), "encoder");
  saved(tiny_gpt2(), "decoder");
  LoadReport report;
  const auto model = VisionEncoderDecoder::from_pretrained(
      scratch() / "encoder", scratch() / "decoder",
      {.build = kSharded,
       .encoder = {.build = {.init = {.dtype = torch::kBFloat16}, .frozen = true}},
       .decoder = {.report = &report}});
  EXPECT_THAT(report.missing,
              testing::AllOf(testing::SizeIs(8), testing::Each(testing::HasSubstr("cross"))));
  Engine engine(model, config_of(3, kAdamW));
  const StateDict before = engine.state_dict();
  std::vector<double> losses;
  for (int step = 0; step < 10; ++step) {
    const Tensor loss = model->loss(data({2, 3, 8, 8}, rank()), tokens(5, rank()));
    engine.backward(loss);
    engine.step();
    losses.push_back(loss.item<double>());
  }
  EXPECT_LT(losses.back(), losses.front() - 0.2);
  for (const auto& item : engine.state_dict()) {
    const bool frozen = item.key().starts_with("encoder.");
    EXPECT_EQ(item.value().scalar_type(), frozen ? torch::kBFloat16 : torch::kFloat);
    EXPECT_EQ(static_cast<bool>(same(item.value(), before[item.key()])), frozen) << item.key();
  }
}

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

RANKS_TEST(Models, ATieHasOneShardAndOneStateAndSurvivesSaving, 3) {
  const auto model = from_config(tiny_gpt2(), kSharded);
  save_pretrained(*model, scratch() / "model");
  const auto loaded = from_pretrained(scratch() / "model", {.build = kSharded});
  EXPECT_TRUE(same(whole(loaded), whole(model)));
  const auto named = loaded->named_parameters();
  EXPECT_EQ(info(named["lm_head.weight"]).value().id,
            info(named["transformer.wte.weight"]).value().id);
  int64_t untied = -named["lm_head.weight"].numel();
  for (const auto& item : named) untied += item.value().numel();
  EXPECT_EQ(Engine(loaded, config_of(0)).stats().optimizer_bytes, 8 * untied);
}

RANKS_TEST(Models, AMissingHeadGetsTheModelsOwnInitialization, 1, 2, 3) {
  const auto backbone = saved(tiny_vit(), "backbone");
  LoadReport report;
  const StateDict values = expect_reference_values([&] {
    return from_pretrained(scratch() / "backbone",
                           {.config_changes = classifier(10).json(), .report = &report});
  });
  EXPECT_THAT(report.missing, testing::ElementsAre("classifier.weight", "classifier.bias"));
  EXPECT_THAT(report.unexpected,
              testing::ElementsAre("vit.pooler.dense.bias", "vit.pooler.dense.weight"));
  EXPECT_NEAR(values["classifier.weight"].std().item<double>(), 0.2, 0.06);
  EXPECT_TRUE(same(values["vit.embeddings.cls_token"],
                   backbone->named_parameters()["embeddings.cls_token"]));
}

RANKS_TEST(Models, MismatchedShapesAreSkippedOnlyOnRequest, 2) {
  const StateDict file = whole(saved(classifier(10), "ten"));
  LoadReport report;
  PretrainedOptions options{
      .build = kSharded, .config_changes = R"({"num_labels": 4})", .report = &report};
  EXPECT_ERROR(from_pretrained(scratch() / "ten", options), "classifier.weight", "[10, 8]",
               "[4, 8]", "allow_mismatched");
  options.allow_mismatched = true;
  const auto model = as<VitClassifier>(from_pretrained(scratch() / "ten", options));
  EXPECT_THAT(report.mismatched, testing::ElementsAre("classifier.weight", "classifier.bias"));
  for (const auto& item : whole(model)) {
    EXPECT_EQ(static_cast<bool>(same(item.value(), file[item.key()])),
              item.key().starts_with("vit."))
        << item.key();
  }
  EXPECT_EQ(model->forward(data({3, 3, 8, 8}, 0)).sizes(), (std::vector<int64_t>{3, 4}));
}

RANKS_TEST(Models, RotaryFrequenciesFollowTheFormulaInAnyPrecision, 2) {
  saved(tiny_llama(), "llama");
  for (int i = 0; i < 1000; ++i) torch::full({1 + i % 64}, NAN);
  const auto model = as<Llama>(
      from_pretrained(scratch() / "llama", {.build = {.init = {.dtype = torch::kBFloat16}}}));
  EXPECT_TRUE(close(model->rotary_frequencies(), torch::tensor({1.0, 0.01}), 1e-8));
  EXPECT_TRUE(model->forward(tokens(5, 0)).isfinite().all().item<bool>());
}

RANKS_TEST(Models, LoadingReadsOnlyTheRanksBytesInFewCollectivesAndLittleMemory, 4) {
  // 200 tensors of 2 MB.
  const auto make = [](int count) {
    return bag([=](Bag& m) {
      for (int i = 0; i < count; ++i) m.add(text("w", i), torch::randn({500, 1000}));
    });
  };
  save_weights(build([&] { return make(200); }), scratch() / "model.safetensors");
  const auto load = [&](int count) {
    const auto model = build([&] { return make(count); }, Config(), {}, 2);
    const int64_t before = collectives();
    // Each parameter is allocated just before progress is reported for it.
    bool fills = false;
    load_weights(model, scratch() / "model.safetensors", {.progress = [&](int64_t, int64_t) {
                   for (const Tensor& w : model->parameters())
                     fills = fills || has_all(Page::of(w)->recipe.describe(), {"normal"});
                 }});
    EXPECT_FALSE(fills);
    return std::pair(model, collectives() - before);
  };
  const int64_t few = load(2).second;
  const MemoryMeter meter;
  const int64_t before = bytes_read();
  const auto [model, many] = load(200);
  EXPECT_LT(meter.peak(), 100e6 / (1 << 20) + 16);
  EXPECT_NEAR(bytes_read() - before, 100e6, 1e6);
  EXPECT_EQ(many, few);
  EXPECT_TRUE(same(local_shard((*model)["w199"]),
                   local_shard((*build([&] { return make(200); }))["w199"])));
}

RANKS_TEST(Models, ANameIsLookedUpInTheHuggingFaceCache, 1) {
  ::setenv("HF_HUB_CACHE", scratch().c_str(), 1);
  const auto model = saved(tiny_gpt2(), "models--some--name/snapshots/abc");
  write("models--some--name/refs/main", "abc");
  EXPECT_TRUE(same(whole(from_pretrained("some/name", {.build = kSharded})), whole(model)));
  EXPECT_ERROR(from_pretrained("other/name"), "other/name", "hf download");
}

RANKS_TEST(Models, BadConfigsNameTheKey, 1) {
  EXPECT_ERROR(
      from_config(ModelConfig::from_file(write("config.json", R"({"model_type": "mamba"})"))),
      "config.json", "mamba", "gpt2, llama");
  EXPECT_ERROR(from_config(tiny_gpt2().with(R"({"n_head": 3})")), "n_head", "n_embd");
  EXPECT_ERROR(from_config(tiny_gpt2().with(R"({"n_layer": 1e9})")), "n_layer", "4096");
  EXPECT_ERROR(from_config(tiny_llama().with(R"({"rope_scaling": {"type": "yarn"}})")), "yarn",
               "llama3");
  EXPECT_ERROR(as<LanguageModel>(from_config(tiny_vit())), "Vit", "LanguageModel");
  EXPECT_ERROR(as<LanguageModel>(from_config(tiny_gpt2()))->forward(tokens(17, 0)), "16 positions");
}

RANKS_TEST(Models, PresetsHaveTheirPublishedSizes, 1) {
  const std::map<std::string, int64_t> sizes{
      {"gpt2", 124'439'808},       {"gpt2-large", 774'030'080}, {"llama-1.1b", 1'100'048'384},
      {"llama-1b", 1'235'814'400}, {"llama-8b", 8'030'261'248}, {"llama-405b", 405'853'388'800},
      {"vit-base", 86'389'248}};
  for (const std::string& name : ModelConfig::preset_names()) {
    std::map<int64_t, int64_t> by_id;
    for (const Tensor& parameter : from_config(ModelConfig::preset(name), kSharded)->parameters())
      by_id[info(parameter).value().id] = parameter.numel();
    int64_t total = 0;
    for (const auto& [id, numel] : by_id) total += numel;
    if (sizes.contains(name)) {
      EXPECT_EQ(total, sizes.at(name)) << name;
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

    // The job runs for as long as its longest sequence, whatever the limit.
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

}  // namespace
}  // namespace zeroshard::test
