#include <unistd.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "comm/collective_log.h"
#include "support/faults.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

constexpr int kThrew = 2;

/// Three ranks train and save, rank 1 meets with `fault`, and all try to go on. On each backend,
/// the others must end with these words, and the checkpoint must be whole.
void expect_explained(const std::function<void()>& fault, int code, const char* timeout,
                      const std::vector<std::string>& words) {
  for (const bool over_gloo : {false, true}) {
    const auto ended = run_ranks(3, [&] {
      if (over_gloo) ::setenv("ZEROSHARD_BACKEND", "gloo", 1);
      ::setenv("ZEROSHARD_TIMEOUT", timeout, 1);
      const auto net = build(make_net);
      Engine engine(net, Config());
      train(engine, *net, 1);
      engine.save_checkpoint(scratch() / "run");
      if (rank() == 1) fault();
      train(engine, *net, 1);
      engine.save_checkpoint(scratch() / "run");
    });
    EXPECT_EQ(ended[1].code, code) << ended[1].output;
    for (const int survivor : {0, 2}) {
      EXPECT_EQ(ended[survivor].code, kThrew);
      EXPECT_TRUE(has_all(ended[survivor].output, words));
      EXPECT_TRUE(has_all(ended[survivor].output,
                          {"What the ranks were doing", "rank 0, 2: waiting for \"gather"}));
    }
    EXPECT_TRUE(has_all(inspect_checkpoint(scratch() / "run"), {"step-1", "\"verified\": true"}));
  }
}

// With a timeout far beyond the harness's, these pass only if the fault itself is seen.
TEST(Failure, ARankThatDiesIsNamedAtOnce) {
  expect_explained([] { std::raise(SIGKILL); }, 128 + SIGKILL, "9999", {"rank 1: no answer"});
}

TEST(Failure, ARankThatThrowsIsNamedAtOnce) {
  expect_explained([] { throw std::runtime_error("bad data"); }, kThrew, "9999", {"rank 1 exited"});
}

TEST(Failure, ARankThatStallsIsNamedAndEndsToo) {
  expect_explained([] { ::pause(); }, 1, "5",
                   {"waited 5 s", "ZEROSHARD_TIMEOUT", "rank 1: busy after \"commit"});
}

/// With a timeout of 30 s, the others must say that `victim` has ended, and not that they waited.
void expect_death_named(
    int victim, const std::function<void(Engine&, Net&)>& go_on,
    const std::function<void()>& set_up = [] {}) {
  const auto ended = run_ranks(3, [&] {
    ::setenv("ZEROSHARD_TIMEOUT", "30", 1);
    set_up();
    const auto net = build(make_net);
    Engine engine(net, Config());
    train(engine, *net, 1);
    go_on(engine, *net);
  });
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_EQ(ended[rank].code, rank == victim ? 128 + SIGKILL : kThrew) << ended[rank].output;
    if (rank == victim) continue;
    const std::string named = text("rank ", victim);
    EXPECT_THAT(ended[rank].output,
                testing::ContainsRegex(text(named, ": no answer|lost its link to ", named)));
    EXPECT_FALSE(has_all(ended[rank].output, {"30 s"})) << ended[rank].output;
  }
}

TEST(Failure, TheDeathOfTheRankThatServesTheStoreIsNamed) {
  const auto go_on = [](Engine& engine, Net& net) {
    if (rank() == 0) std::raise(SIGKILL);
    train(engine, net, 1);
  };
  expect_death_named(0, go_on, [] {
    // Another loopback address, on which the harness's port is free.
    ::setenv("MASTER_ADDR", "127.0.0.2", 1);
    ::unsetenv("TORCHELASTIC_USE_AGENT_STORE");
  });
}

TEST(Failure, ADeathDuringAnAsynchronousSaveIsNamed) {
  expect_death_named(2, [](Engine& engine, Net& /*net*/) {
    if (rank() == 2) arm_fault(Fault::kKill, 1);
    engine.save_checkpoint(scratch() / "run", {.asynchronous = true});
    engine.wait_for_checkpoint();
  });
}

TEST(Failure, ADeathNeverGivesAWrongMean) {
  expect_death_named(1, [](Engine& /*engine*/, Net& /*net*/) {
    if (rank() == 1) std::raise(SIGKILL);
    Mesh().mean(torch::ones({}));
  });
}

RANKS_TEST(Failure, ARankThatADebuggerStopsIsNotTakenForDead, 2) {
  Mesh().any(true);
  const auto id = static_cast<pid_t>(
      Mesh()
          .mean(torch::tensor(rank() == 1 ? 2.0 * ::getpid() : 0, torch::kDouble))
          .item<double>());
  std::jthread debugger;
  if (rank() == 1) std::raise(SIGSTOP);
  if (rank() == 0) {
    debugger = std::jthread([id] {
      std::this_thread::sleep_for(std::chrono::seconds(device().is_cpu() ? 1 : 15));
      while (!fs::exists(scratch() / "continued")) ::kill(id, SIGCONT), std::this_thread::yield();
    });
  } else {
    write("continued", "");
  }
  EXPECT_TRUE(Mesh().any(rank() == 1));
}

TEST(Failure, AWaitLeftToAStreamCountsUntilItIsOver) {
  CollectiveLog log("all", {0, 1});
  int finished = 0;
  for (const int i : {0, 1}) log.queue_wait(text("gather ", i), [&, i] { return finished > i; });
  for (; finished < 2; ++finished) {
    EXPECT_TRUE(log.activity().waiting);
    EXPECT_EQ(log.activity().label, text("gather ", finished));
  }
  EXPECT_FALSE(log.activity().waiting);
}

RANKS_TEST(Failure, ARankThatNeverJoinsIsNamed, 3) {
  ::setenv("ZEROSHARD_TIMEOUT", "3", 1);
  if (rank() != 1) {
    EXPECT_ERROR(ZeroInit{}, "rank 1 of 3 never joined");
  }
}

RANKS_TEST(Failure, DifferentModelsOrConfigsAreNamed, 4) {
  EXPECT_ERROR(Engine(build([] { return nn::Linear(3, rank() == 2 ? 5 : 4); }), Config()), "rank 2",
               "weight", "[4, 3]", "[5, 3]");
  EXPECT_ERROR(Engine(build(make_net), config_of(rank() == 1 ? 2 : 3)), "rank 1",
               "zero_optimization.stage = 2");
  EXPECT_ERROR(
      Engine(build(make_net), config_of(3, "", rank() == 3 ? R"("mics_shard_size": 2,)" : "")),
      "rank 3", "mics_shard_size");
}

RANKS_TEST(Failure, ARankOnAnotherMeshIsNamedAtOnce, 4) {
  ::setenv("ZEROSHARD_TIMEOUT", "9999", 1);
  EXPECT_ERROR(ZeroInit({.mesh = Mesh({rank() == 3 ? 1 : 2})}), "rank 3", "tensor-parallel degree");
}

RANKS_TEST(Failure, SharedMemoryHasNoNameThatCouldOutliveTheJob, 3) {
  ::unsetenv("ZEROSHARD_BACKEND");
  ::setenv("ZEROSHARD_DEVICE", "cpu", 1);
  Mesh().any(true);
  std::vector<std::string> mapped;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/dev/shm/zeroshard-") != std::string::npos) mapped.push_back(line);
  }
  EXPECT_THAT(mapped, testing::ElementsAre(testing::EndsWith("(deleted)")));
}

}  // namespace
}  // namespace zeroshard::test
