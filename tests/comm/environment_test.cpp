#include "comm/environment.h"

#include <sys/socket.h>

#include <map>
#include <random>

#include "base/process.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Comm, WithNoLauncherTheWorldIsOne, 1) {
  ::unsetenv("RANK");
  ::unsetenv("WORLD_SIZE");
  ::unsetenv("MASTER_ADDR");
  EXPECT_EQ(world_size(), 1);
  expect_twin(make_net, net_loss, config_of(3, kAdamW));
}

RANKS_TEST(Comm, BadVariablesAreNamed, 1) {
  ::setenv("WORLD_SIZE", "2", 1);
  ::setenv("RANK", "2", 1);
  EXPECT_ERROR(rank(), "RANK", "0 to 1");
  ::setenv("RANK", "1", 1);
  ::unsetenv("MASTER_PORT");
  EXPECT_ERROR(rank(), "MASTER_PORT", "zeroshard launch");
}

// The tests with the real torchrun and mpirun, and with jobs on two hosts, are in tests/interop.

/// Replaces the environment variables that the test harness sets with those of another launcher.
void launch_with(const std::map<std::string, std::string>& variables) {
  for (const char* name :
       {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "TORCHELASTIC_USE_AGENT_STORE"})
    ::unsetenv(name);
  for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
}

RANKS_TEST(Launchers, SlurmsVariablesStartAJob, 3) {
  const std::string own = variable("RANK").value_or("");
  // The test harness's store holds the port on 127.0.0.1, so use another loopback address.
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

RANKS_TEST(Launchers, RanksOfOtherLaunchersFormOneJobOrSayWhatIsMissing, 1) {
  const std::vector<std::map<std::string, std::string>> launchers{
      {{"PMI_RANK", "2"},
       {"PMI_SIZE", "4"},
       {"MPI_LOCALRANKID", "0"},
       {"MPI_LOCALNRANKS", "2"},
       {"SLURM_STEP_NODELIST", "other"}},
      {{"PMI_RANK", "2"}, {"PMI_SIZE", "4"}},
      {{"PALS_RANKID", "2"}, {"PMI_SIZE", "4"}},
      {{"MV2_COMM_WORLD_RANK", "2"}, {"MV2_COMM_WORLD_SIZE", "4"}},
      {{"JSM_NAMESPACE_RANK", "2"}, {"JSM_NAMESPACE_SIZE", "4"}},
      {{"FLUX_TASK_RANK", "2"}, {"FLUX_JOB_SIZE", "4"}}};
  for (const auto& variables : launchers) {
    launch_with(variables);
    EXPECT_ERROR(Environment::read(), "4 ranks", "MASTER_ADDR");
    ::setenv("MASTER_ADDR", "first", 1);
    const Environment found = Environment::read();
    EXPECT_EQ(std::tuple(found.rank, found.size, found.master_address), std::tuple(2, 4, "first"));
    for (const auto& [name, value] : variables) ::unsetenv(name.c_str());
  }
  launch_with({{"PMIX_RANK", "0"}});
  EXPECT_ERROR(Environment::read(), "PMIx", "WORLD_SIZE");

  // On one host, the socket to Hydra's process tells one job from another.
  std::array<int, 2> sockets{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()), 0);
  ::unsetenv("MASTER_PORT");
  launch_with({{"PMI_RANK", "1"},
               {"PMI_SIZE", "2"},
               {"MPI_LOCALRANKID", "1"},
               {"MPI_LOCALNRANKS", "2"},
               {"PMI_FD", text(sockets[0])}});
  EXPECT_EQ(Environment::read().size, 2);
  EXPECT_GE(Environment::read().master_port, 20000);
}

}  // namespace
}  // namespace zeroshard::test
