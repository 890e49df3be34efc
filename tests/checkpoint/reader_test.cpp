#include <random>
#include <set>

#include "support/checkpoints.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

TEST(Checkpoint, EachRankReadsOnlyWhatItNeeds) {
  const auto make = [] { return build([] { return nn::Linear(4096, 2049); }); };
  on_ranks(2, [&] { Engine(make(), Config()).save_checkpoint(scratch() / "run"); });
  on_ranks(4, [&] {
    Engine engine(make(), Config());
    const int64_t before = bytes_read();
    engine.load_checkpoint(scratch() / "run");
    // Each rank reads a quarter of the weights and of both Adam moments, and does so twice: once to
    // verify the checksums, and once to load the values.
    EXPECT_LT(bytes_read() - before, (2 * 3 * 8 + 8) << 20);
  });
}

TEST(Checkpoint, RanksWithTheirOwnFoldersResumeOrListWhatIsMissing) {
  const auto folder = [] { return scratch() / text("disk ", rank()); };
  on_ranks(3, [&] {
    for (const int stage : {0, 3}) {
      const auto net = build(make_full_net);
      Engine saver(net, config_of(stage));
      train(saver, *net, 1);
      saver.save_checkpoint(folder());
      const auto other = build(make_full_net, Config(), {}, 2);
      Engine loader(other, config_of(stage));
      loader.load_checkpoint(folder());
      EXPECT_TRUE(same(everything(loader, *other), everything(saver, *net)));
    }
  });
  on_ranks(2, [&] {
    EXPECT_ERROR(Engine(build(make_full_net), Config()).load_checkpoint(folder()), "missing",
                 "weights-00001-0.safetensors", "3 ranks");
  });
}

// tests/fixtures keeps a checkpoint of each released format version. Every later release must load
// all of its contents.
RANKS_TEST(Checkpoint, FormatVersionOneOpens, 1, 2) {
  const auto model = build([] {
    return bag([](Bag& m) {
      m.add("tied", m.add("matrix", torch::zeros({5, 7})));
      m.add("scalar", torch::zeros({}));
      m.add("frozen", torch::zeros({3}), false);
      m.register_buffer("count", torch::zeros({}, torch::kLong));
    });
  });
  Engine engine(model, Config());
  const LoadedCheckpoint loaded = engine.load_checkpoint(fixture("checkpoint-v1"));
  EXPECT_EQ(loaded.steps, 1);
  EXPECT_EQ(loaded.user_state, R"({"epoch":3})");
  const Tensor index = torch::arange(35.0).view({5, 7});
  const StateDict state = everything(engine, *model);
  EXPECT_TRUE(same(state["tied"], index));
  EXPECT_TRUE(close(state["matrix/exp_avg"], index * 0.1));
  EXPECT_TRUE(close(state["matrix/exp_avg_sq"], index.square() * 0.001));
  EXPECT_EQ(state["scalar"].item<double>(), 0.5);
  EXPECT_EQ(state["scalar/step"].item<int>(), 1);
  EXPECT_TRUE(same(state["frozen"], torch::full({3}, 2.0)));
  EXPECT_EQ(state["count"].item<int>(), 42);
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
  // An engine that has not stepped yet loads its optimizer state before all ranks have verified
  // their files, so a failed load must reset that state.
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
