#include "models/tiny_models.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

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

}  // namespace
}  // namespace zeroshard::test
