#include <locale>

#include "base/folder_lock.h"
#include "checkpoint/stamped.h"
#include "support/faults.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Checkpoint, SavingOnOneRankIsAnErrorThatNamesBothCalls, 2) {
  const auto net = build(make_net);
  Engine engine(net, Config());
  diverges_on_purpose();
  EXPECT_ERROR(
      rank() == 0 ? void(engine.save_checkpoint(scratch() / "run")) : void(train(engine, *net, 1)),
      "save_checkpoint", "step");
  EXPECT_THAT(list_checkpoints(scratch() / "run"), testing::IsEmpty());
}

RANKS_TEST(Checkpoint, AGlobalLocaleThatGroupsDigitsChangesNothing, 1, 3) {
  struct German : std::numpunct<char> {
    char do_decimal_point() const override { return ','; }
    char do_thousands_sep() const override { return '.'; }
    std::string do_grouping() const override { return "\3"; }
  };
  std::locale::global(std::locale(std::locale::classic(), new German));
  const auto net = build(make_net);
  Engine engine(net, config_of(3, kAdamW));
  train(engine, *net, 1);
  engine.save_checkpoint(scratch() / "run");
  const StateDict saved = engine.state_dict();
  train(engine, *net, 1);
  engine.load_checkpoint(scratch() / "run");
  EXPECT_TRUE(same(engine.state_dict(), saved));
  EXPECT_EQ(text(1234567, " ", 0.5, " ", listing(std::array{1000, 2000})),
            "1234567 0.5 1000, 2000");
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

RANKS_TEST(Checkpoint, SavesOfOneJobShareAFolder, 2) {
  // The third engine is on a mesh of its own on each rank.
  std::map<std::string, Engine> engines;
  engines.try_emplace("actor", build(make_net), Config());
  engines.try_emplace("critic", build(make_net, Config(), {}, 2), Config());
  engines.try_emplace(text("own-", rank()),
                      build(make_net, Config(), {.mesh = Mesh::solo()}, 3 + rank()), Config());
  for (int round = 0; round < 30; ++round) {
    for (auto& [tag, engine] : engines)
      engine.save_checkpoint(scratch() / "run", {.tag = tag, .asynchronous = true});
  }
  for (auto& [tag, engine] : engines) {
    engine.wait_for_checkpoint();
    const auto plain = make_net();
    load_weights(plain, scratch() / "run", {.tag = tag});
    EXPECT_TRUE(same(whole(plain), engine.state_dict())) << tag;
  }
}

RANKS_TEST(Checkpoint, AnotherJobIsKeptOutForAsLongAsTheEngineLives, 2) {
  const fs::path folder = scratch() / "run";
  std::optional<Engine> engine(std::in_place, build(make_net), Config());
  engine->save_checkpoint(folder);
  EXPECT_ERROR(FolderLock(folder, "another job"), "another running job", folder.string());
  Mesh().any(true);
  engine.reset();
  Mesh().any(true);
  const FolderLock other(folder, "another job");
  EXPECT_ERROR(save_checkpoint(build(make_net), folder), "another running job");
}

RANKS_TEST(Checkpoint, WhatIsSavedCanBeReadBack, 2) {
  const auto net = build(make_net);
  Engine engine(net, Config());
  engine.save_checkpoint(scratch() / "run",
                         {.user_state = R"({"a": Infinity, "b": [NaN, -1e999], "c": NaN})"});
  const std::string state = R"({"a":Infinity,"b":[NaN,-Infinity],"c":NaN})";
  EXPECT_EQ(engine.load_checkpoint(scratch() / "run").user_state, state);
  EXPECT_ERROR(engine.save_checkpoint(scratch() / "run", {.model_config = "{} // \xff"}),
               "could not save", "intact");
  EXPECT_EQ(engine.load_checkpoint(scratch() / "run").user_state, state);
}

RANKS_TEST(Checkpoint, IntegersOfAnySizeComeBack, 2) {
  Engine engine(build(make_net), Config());
  const std::string state = text(R"({"a":[-9223372036854775809,)", std::string(400, '7'),
                                 R"(],"b":"18446744073709551616","c":18446744073709551615})");
  engine.save_checkpoint(scratch() / "run", {.user_state = state});
  EXPECT_EQ(engine.load_checkpoint(scratch() / "run").user_state, state);
}

RANKS_TEST(Checkpoint, ATensorThatNoFileCanHoldIsNamedWithoutBlamingTheDisk, 2) {
  const std::map<std::string, Tensor> buffers{{"deep", torch::ones(std::vector<int64_t>(34, 1))},
                                              {"wide", torch::ones({2}, torch::kComplexDouble)}};
  const auto expect_refusal = [](const std::shared_ptr<Bag>& model, const std::string& name) {
    for (const std::string& error :
         {error_of([&] { save_checkpoint(model, scratch() / "run"); }),
          error_of([&] { save_weights(model, scratch() / "model.safetensors"); })}) {
      EXPECT_TRUE(has_all(error, {name}));
      EXPECT_THAT(error, testing::Not(testing::HasSubstr("disk")));
    }
  };
  for (const auto& entry : buffers) {
    expect_refusal(build([&] {
                     return bag([&](Bag& m) {
                       m.add("weight", torch::ones({3, 3}));
                       m.register_buffer(entry.first, entry.second);
                     });
                   }),
                   entry.first);
  }
  expect_refusal(build([] { return bag([](Bag& m) { m.add("__metadata__", torch::ones({3})); }); }),
                 "__metadata__");
}

TEST(Checkpoint, AnAsynchronousSaveWhoseErrorNobodyTakesFailsTheProcess) {
  const auto ended = run_ranks(1, [] {
    Engine engine(build(make_net), Config());
    arm_fault(Fault::kDiskFull, 1);
    engine.save_checkpoint(scratch() / "out", {.tag = "late", .asynchronous = true});
  });
  EXPECT_EQ(ended[0].code, 1);
  EXPECT_TRUE(has_all(ended[0].output, {"zeroshard: ", "could not save"}));
}

}  // namespace
}  // namespace zeroshard::test
