// The real torchrun and mpirun, and jobs on two hosts, are in tests/interop.

#include <random>

#include <zeroshard/models.h>

#include "base/json.h"
#include "comm/environment.h"
#include "support/program.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

/// Swaps the harness's variables for another launcher's.
void launch_with(const std::map<std::string, std::string>& variables) {
  for (const char* name :
       {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "TORCHELASTIC_USE_AGENT_STORE"})
    ::unsetenv(name);
  for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
}

RANKS_TEST(Launchers, SlurmsVariablesStartAJob, 3) {
  const std::string own = variable("RANK").value_or("");
  // Another loopback address, on which the harness's port is free.
  launch_with({{"SLURM_PROCID", own},
               {"SLURM_LOCALID", own},
               {"SLURM_NTASKS", "8"},
               {"SLURM_STEP_NUM_TASKS", "3"},
               {"SLURM_STEP_NODELIST", "127.0.0.[2-3,7],absent"}});
  EXPECT_EQ(text(rank(), "/", world_size()), own + "/3");
  expect_twin(make_net, net_loss, config_of(3, kAdamW));
}

RANKS_TEST(Launchers, ThePortFollowsTheJobAndABatchScriptIsOneRank, 1) {
  ::unsetenv("MASTER_PORT");
  launch_with({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}, {"SLURM_JOB_ID", "17"}});
  EXPECT_EQ(Environment::read().size, 1);
  launch_with({{"SLURM_STEP_NODELIST", "gpu[07-09]"}});
  const Environment first = Environment::read();
  EXPECT_EQ(std::tuple(first.size, first.master_address), std::tuple(8, "gpu07"));
  EXPECT_EQ(Environment::read().master_port, first.master_port);
  launch_with({{"SLURM_JOB_ID", "18"}});
  EXPECT_NE(Environment::read().master_port, first.master_port);
  launch_with({{"OMPI_COMM_WORLD_RANK", "2"},
               {"OMPI_COMM_WORLD_SIZE", "4"},
               {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}});
  EXPECT_ERROR(Environment::read(), "-x MASTER_ADDR");
}

TEST(Launchers, TheFirstHostOfAnyListIsFound) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string list;
    std::string first;
    for (auto parts = 1 + random() % 4; parts > 0; --parts) {
      const std::string number = text("0", random() % 99);
      const std::array forms{number, text("[", number, "]"), text("[", number, "-99]"),
                             text("[", number, ",7-9]")};
      list += "rack-" + forms.at(random() % forms.size());
      first += "rack-" + number;
    }
    ASSERT_EQ(first_host(list + (trial % 2 == 0 ? ",other[1-2]" : "")), first) << list;
  }
  EXPECT_ERROR(first_host("gpu[1-"), "SLURM_STEP_NODELIST", "MASTER_ADDR");
}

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
  // So that LibTorch's code, which is read in at its first use, does not count.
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
  // The two tables of 128256 rows are cut at whole rows: 251, where 250.5 would be even.
  EXPECT_EQ(own, 2 * (whole / 512 + 16384));
  EXPECT_NEAR(memory.peak(), static_cast<double>(own >> 20), 32);
}

TEST(Rehearsal, TheCommandsWriteNothing) {
  EXPECT_TRUE(has_all(succeeds("init --model llama-tiny -n 600 --tp 2 --rehearse 5"),
                      {"Rank 5 of 600", "Building took"}));
  EXPECT_TRUE(has_all(succeeds(training() + " --steps 2 --out run -n 6 --rehearse 4"),
                      {"rehearsal", "Memory peaked"}));
  EXPECT_FALSE(fs::exists(scratch() / "run"));
  expect_failure("init --model llama-tiny -n 2 --rehearse 2", 2, {"--rehearse"});
  const json::value plan = json::parse(stdout_of("plan --model llama-tiny -n 4 --tp 2 --json"));
  const double bytes = 4 * plan.at("parameters").to_number<double>();
  EXPECT_NEAR(plan.at_pointer("/plans/0/weight_bytes").to_number<double>(), bytes / 2, bytes / 100);
}

}  // namespace
}  // namespace zeroshard::test
