#include "models/tiny_models.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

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

RANKS_TEST(Models, ANameIsLookedUpInTheHuggingFaceCache, 1) {
  ::setenv("HF_HUB_CACHE", scratch().c_str(), 1);
  const auto model = saved(tiny_gpt2(), "models--some--name/snapshots/abc");
  write("models--some--name/refs/main", "abc");
  EXPECT_TRUE(same(whole(from_pretrained("some/name", {.build = kSharded})), whole(model)));
  EXPECT_ERROR(from_pretrained("other/name"), "other/name", "hf download");
}

}  // namespace
}  // namespace zeroshard::test
