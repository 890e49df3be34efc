#include <unistd.h>

#include <csignal>
#include <random>
#include <thread>

#include "support/faults.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

/// A model whose every weight is the number of the save that it is in.
struct Stamped {
  Stamped() : engine(model, Config()) {}

  void save(int number, const SaveOptions& options) {
    StateDict state = engine.local_state_dict();
    for (const auto& item : state) item.value().fill_(number);
    engine.load_local_state_dict(state);
    SaveOptions stamped = options;
    stamped.user_state = text(number);
    engine.save_checkpoint(scratch() / "run", stamped);
  }

  /// The number of the save that loads.
  int load() {
    const int number = std::stoi(engine.load_checkpoint(scratch() / "run").user_state);
    for (const auto& item : engine.state_dict())
      EXPECT_TRUE(same(item.value(), torch::full_like(item.value(), number)));
    return number;
  }

  nn::Linear model = build([] { return nn::Linear(7, 5); });
  Engine engine;
};

TEST(Crash, NoneOfTwoHundredKillPointsLosesTheLastCheckpoint) {
  on_ranks(2, [] { Stamped().save(0, {.tag = "0"}); });
  std::mt19937 random(1);
  std::map<int, int> outcomes;
  int last = 0;
  for (int trial = 1, kills = 0; kills < 200 && !HasFailure(); ++trial) {
    ASSERT_LT(trial, 1000);
    const auto victim = static_cast<int>(random() % 2);
    const auto call = static_cast<int64_t>(1 + random() % 56);
    // Tags repeat, so most saves replace one, and often the latest.
    const SaveOptions options{.tag = text(random() % 3),
                              .keep_last = 1 + random() % 2,
                              .asynchronous = random() % 4 == 0};
    const auto ended = run_ranks(2, [&] {
      Stamped job;
      const int found = job.load();
      EXPECT_TRUE(found == last || found == trial - 1) << found << " after " << last;
      if (rank() == 0) write(HasFailure() ? "lost" : "found", text(found));
      if (rank() == victim) write("victim", text(::getpid()));
      Mesh().any(true);
      // As a launcher would, end the survivor at once, which is one more kill point.
      std::thread([file = text("/proc/", read_file(scratch() / "victim", 99), "/cwd")] {
        for (std::error_code error; fs::exists(file, error);)
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        std::_Exit(0);
      }).detach();
      if (rank() == victim) arm_fault(Fault::kKill, call);
      job.save(trial, options);
      job.engine.wait_for_checkpoint();
      std::_Exit(0);
    });
    ASSERT_TRUE(fs::exists(scratch() / "found") && !fs::exists(scratch() / "lost"))
        << "trial " << trial << ended[0].output << ended[1].output;
    const int found = std::stoi(read_file(scratch() / "found", 99));
    fs::remove(scratch() / "found");
    ++outcomes[found == trial - 1 ? 1 : 0];
    const bool killed = ended[victim].code == 128 + SIGKILL;
    kills += killed ? 1 : 0;
    last = ended[victim].code == 0 ? trial : found;
  }
  EXPECT_GT(outcomes[0], 20);
  EXPECT_GT(outcomes[1], 20);
  on_ranks(2, [] {
    Stamped job;
    job.load();
    job.save(0, {.keep_last = 1});
  });
  // Only the pointer and that checkpoint are left.
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch() / "run"), {}), 2);
}

RANKS_TEST(Crash, AFullDiskFailsOnAllRanksAndKeepsACheckpoint, 2) {
  Stamped job;
  job.save(0, {.tag = "only"});
  int last = 0;
  int failures = 0;
  for (int call = 1; call <= 60; ++call) {
    if (rank() == call % 2) arm_fault(Fault::kDiskFull, 1 + call / 2);
    const std::string error = error_of([&] { job.save(call, {.tag = "only"}); });
    arm_fault(Fault::kDiskFull, 0);
    EXPECT_EQ(Mesh().any(!error.empty()),
              has_all(error, {"No space left", text("rank ", call % 2)}))
        << error;
    const int found = job.load();
    EXPECT_TRUE(found == call || (found == last && !error.empty()));
    failures += found == call ? 0 : 1;
    last = found;
  }
  EXPECT_GT(failures, 10);
}

RANKS_TEST(Crash, AFailedAsynchronousWriteSurfacesAtTheNextCall, 2) {
  Stamped job;
  job.save(1, {});
  if (rank() == 1) arm_fault(Fault::kDiskFull, 1);
  job.save(2, {.asynchronous = true});
  EXPECT_ERROR(job.engine.wait_for_checkpoint(), "rank 1", "No space left");
  job.save(3, {.asynchronous = true});
  const auto keep_stepping = [&] {
    for (int i = 0; i < 100000; ++i) job.engine.step();
  };
  EXPECT_ERROR(keep_stepping(), "rank 1", "No space left");
  EXPECT_EQ(job.load(), 1);
}

RANKS_TEST(Crash, DamageToAnyFileIsNamedOnAllRanksAndChangesNothing, 3) {
  const auto net = build(make_net);
  Engine engine(net, Config());
  train(engine, *net, 1);
  const fs::path older = engine.save_checkpoint(scratch() / "run");
  train(engine, *net, 1);
  const fs::path saved = engine.save_checkpoint(scratch() / "run");
  train(engine, *net, 1);
  const StateDict before = engine.state_dict();
  // A new engine reads its moments before every rank has checked its files.
  const auto new_net = build(make_net);
  Engine new_engine(new_net, Config());
  std::set<fs::path> files(fs::directory_iterator(saved), {});
  std::mt19937 random(2);
  for (const fs::path& file : files) {
    const std::string original = read_file(file, 1 << 20);
    std::vector<std::optional<std::string>> damaged{std::nullopt,
                                                    original.substr(0, original.size() - 2)};
    for (const size_t at : {random() % original.size(), original.size() - 1})
      (*damaged.emplace_back(original))[at] ^= 4;
    const std::string swapped = read_file(older / file.filename(), 1 << 20);
    if (swapped != original && file.extension() != ".json") damaged.emplace_back(swapped);
    for (const auto& bytes : damaged) {
      Mesh().any(true);
      if (rank() == 0) bytes ? void(write(file, *bytes)) : void(fs::remove(file));
      Mesh().any(true);
      EXPECT_ERROR(engine.load_checkpoint(scratch() / "run"), file.filename());
      EXPECT_ERROR(new_engine.load_checkpoint(scratch() / "run"), file.filename());
      EXPECT_ERROR(inspect_checkpoint(scratch() / "run"), file.filename());
    }
    Mesh().any(true);
    if (rank() == 0) write(file, original);
  }
  EXPECT_TRUE(same(engine.state_dict(), before));
  EXPECT_EQ(engine.steps(), 3);
  train(new_engine, *new_net, 3);
  EXPECT_TRUE(same(new_engine.state_dict(), before));
  EXPECT_EQ(engine.load_checkpoint(scratch() / "run").steps, 2);
}

}  // namespace
}  // namespace zeroshard::test
