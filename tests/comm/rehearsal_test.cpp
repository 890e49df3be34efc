#include <zeroshard/models.h>

#include "support/common.h"

namespace zeroshard::test {
namespace {

TEST(Rehearsal, ARankAloneHoldsWhatItHoldsAmongItsPeers) {
  const auto hold = [](const std::string& name) {
    const auto model =
        build([] { return models::from_config(models::ModelConfig::preset("llama-tiny")); });
    Engine engine(model, Config());
    const Tensor shards = engine.local_state_dict({.flat = true}).front().value().cpu();
    const Tensor tokens = torch::arange(4).view({1, 4});
    engine.backward(models::as<models::LanguageModel>(model)->loss(tokens, tokens));
    EXPECT_TRUE(engine.step().applied);
    const EngineStats stats = engine.stats();
    if (rank() == 1) {
      write(name,
            text(stats.weight_bytes, " ", stats.gradient_bytes, " ", stats.optimizer_bytes, " ",
                 std::string_view(static_cast<const char*>(shards.data_ptr()), shards.nbytes())));
    }
    return engine;
  };
  on_ranks(3, [&] { hold("real"); });
  on_ranks(1, [&] {
    ::setenv("ZEROSHARD_REHEARSE", "1/3", 1);
    EXPECT_ERROR(hold("rehearsed").save_checkpoint(scratch() / "run"), "rehearsal", "cannot save");
  });
  EXPECT_TRUE(read_file(scratch() / "real", 1 << 30) ==
              read_file(scratch() / "rehearsed", 1 << 30));
}

RANKS_TEST(Rehearsal, RankZeroOf512AllocatesItsShareOfLlama405B, 1) {
  ::setenv("ZEROSHARD_REHEARSE", "0/512", 1);
  // Build a tiny model first. LibTorch's code is read into memory at its first use, and must not
  // count towards the peak.
  shard(models::from_config(models::ModelConfig::preset("llama-tiny"),
                            {.init = {.dtype = torch::kBFloat16}}));
  const MemoryMeter memory;
  const auto model = models::from_config(models::ModelConfig::preset("llama-405b"),
                                         {.init = {.dtype = torch::kBFloat16}});
  shard(model);
  int64_t whole = 0;
  int64_t own = 0;
  for (const Tensor& parameter : model->parameters()) {
    whole += parameter.numel();
    own += static_cast<int64_t>(local_shard(parameter).nbytes());
  }
  EXPECT_EQ(whole, 405'853'388'800);
  // The embedding and the head have 128256 rows, and are cut at whole rows. Rank 0 gets 251 rows of
  // each, where an even share would be 250.5.
  EXPECT_EQ(own, 2 * (whole / 512 + 16384));
  EXPECT_NEAR(memory.peak(), static_cast<double>(own >> 20), 32);
}

}  // namespace
}  // namespace zeroshard::test
