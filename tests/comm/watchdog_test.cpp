#include "comm/watchdog.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "support/faults.h"
#include "support/stack.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Scope, IfOneRankThrowsTheOtherGetsAnError, 2) {
  const auto make = [] { return rank() == 1 ? throw Error("out of patience") : make_net(); };
  EXPECT_ERROR(Engine(build(make), Config()), rank() == 1 ? "patience" : "rank 1 exited");
}

constexpr int kThrew = 2;

/// Three ranks train and save. Then rank 1 runs `fault`, and all ranks try to continue. On each
/// backend, rank 1 must exit with `code`, the other ranks' errors must contain `words`, and the
/// first checkpoint must be intact.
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

// The next two tests set a timeout far longer than the test harness's, so they pass only if the
// watchdog detects the failure itself.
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

/// Expects the other ranks to report that rank `victim` has died, and not that their 30 s timeout
/// ran out.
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
    // The test harness's store holds the port on 127.0.0.1, so use another loopback address.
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

RANKS_TEST(Failure, ARankWhoseWatchdogIsStuckInCudaStillBeats, 2) {
  const auto stall = std::chrono::seconds(12);
  const Environment environment = Environment::read();
  static Watchdog watchdog(c10::make_intrusive<c10d::PrefixStore>(
                               "own", connect_store(environment, environment.timeout)),
                           environment);
  watchdog.begin_requiring_heartbeats();
  const auto log = std::make_shared<CollectiveLog>("stalled", std::vector{0, 1});
  watchdog.watch(log, [] {});
  if (rank() == 1)
    log->queue_wait("a gather", [=] { return std::this_thread::sleep_for(stall), true; });
  std::this_thread::sleep_for(stall + std::chrono::seconds(1));
  EXPECT_EQ(error_of([] { watchdog.throw_if_failed(); }), "");
  watchdog.leave();
}

TEST(Failure, APeerThatDiesInBackwardIsAnErrorThatCanBeCaught) {
  const auto ended = run_ranks(2, [] {
    diverges_on_purpose();
    const auto stack = build([] { return std::make_shared<Stack>(24); });
    Engine engine(stack, Config());
    const auto steps = [&] {
      for (int step = 0; step < 3; ++step) {
        Tensor x = data({1, 5}, 0);
        for (int i = 0; i < 24; ++i) {
          x = stack->layers[i](x);
          if (step == 2 && i == 17 && rank() == 1)
            x.register_hook([](const Tensor&) { std::_Exit(0); });
        }
        engine.backward(x.sum());
        engine.step();
      }
    };
    EXPECT_ERROR(steps(), "rank 1");
  });
  EXPECT_EQ(ended[0].code, 0) << ended[0].output;
}

TEST(Failure, AnEvaluationNeverReturnsGarbage) {
  const auto ended = run_ranks(2, [] {
    diverges_on_purpose();
    const auto stack = build(make_stack);
    const Engine engine(stack, Config());
    const torch::NoGradGuard no_grad;
    stack->loss({}, {0, 1, 2, 3});
    Mesh().any(false);
    // The pass has a route now, so rank 0 goes on to its gathers with no further exchange.
    stack->loss({}, {0});
    if (rank() == 1) std::_Exit(0);
    EXPECT_ERROR(stack->loss({}, {1, 2, 3}).item(), "rank 1");
  });
  EXPECT_EQ(ended[0].code, 0) << ended[0].output;
}

RANKS_TEST(Failure, AForkedChildThatExitsLeavesTheJobAlone, 2) {
  const auto net = build(make_net);
  const std::string disk =
      text(R"("offload_param": {"device": "nvme", "nvme_path": )", scratch(), "},");
  std::optional<Engine> engine(std::in_place, net, config_of(3, kAdamW, disk));
  const StateDict before = engine->state_dict();
  if (const pid_t child = ::fork(); child == 0) {
    engine.reset();
    std::exit(0);
  } else {
    int status = -1;
    ::waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  EXPECT_TRUE(same(engine->state_dict(), before));
  train(*engine, *net, 2);
}

}  // namespace
}  // namespace zeroshard::test
