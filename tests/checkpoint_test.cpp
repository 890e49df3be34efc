#include "base/json.h"
#include "checkpoint/recent_files.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

/// A net with a frozen layer, statistics and an integer buffer.
std::shared_ptr<Net> make_full_net() {
  auto net = make_net();
  net->down->weight.set_requires_grad(false);
  net->register_buffer("statistics", torch::rand({3}));
  net->register_buffer("count", torch::randint(1000, {2}));
  return net;
}

/// Weights, buffers and optimizer state.
StateDict everything(Engine& engine, const nn::Module& model) {
  StateDict state = engine.state_dict({.device = torch::kCPU});
  for (const auto& parameter : model.named_parameters()) {
    if (!parameter.value().requires_grad()) continue;
    for (const auto& item : engine.optimizer_state(parameter.value()))
      state.insert(parameter.key() + "/" + item.key(), item.value().cpu());
  }
  return state;
}

// How one job of a test tells the next what to expect.
void remember(const StateDict& state, const std::string& name) {
  if (rank() == 0) torch::save(state.values(), (scratch() / name).string());
}
StateDict recall(const std::string& name, const StateDict& like) {
  std::vector<Tensor> values;
  torch::load(values, (scratch() / name).string());
  StateDict state;
  for (size_t i = 0; i < like.size(); ++i) state.insert(like[i].key(), values.at(i));
  return state;
}

TEST(Checkpoint, ResumingInANewProcessEqualsNotStopping) {
  const auto run = [](int stage, bool resumes) {
    const Config config = config_of(
        stage,
        kAdamW + R"("fp16": {"enabled": true, "initial_scale_power": 17, "loss_scale_window": 2},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 20}},)");
    const auto net = build(make_full_net, config, {}, resumes ? 2 : 1);
    Engine engine(net, config, {.groups = {{{net->gain}, resumes ? 0.5 : 0.05}}});
    torch::manual_seed(rank() + (resumes ? 100 : 0));
    // Shuffled epochs of five, with the position kept as user state.
    Tensor record = torch::zeros({12, 4}, torch::kDouble);
    int64_t position = 0;
    if (resumes)
      position = json::parse(engine.load_checkpoint(scratch() / "run").user_state)
                     .at("position")
                     .as_int64();
    for (; position < 12; ++position) {
      if (position == 7 && !resumes)
        engine.save_checkpoint(scratch() / "run", {.user_state = R"({"position": 7})"});
      const auto sample = data({5}, position / 5).argsort()[position % 5].item<int>();
      const Tensor loss = net->loss({sample, 0, rank()}, 0.3);
      net->buffers()[0] += loss.detach();
      engine.backward(loss);
      const StepResult result = engine.step();
      record[position] = torch::tensor({loss.item<double>(), result.learning_rate,
                                        result.loss_scale, net->buffers()[0][0].item<double>()},
                                       torch::kDouble);
    }
    EXPECT_EQ(engine.steps(), 12);
    StateDict state = everything(engine, *net);
    state.insert("record", Mesh().mean(record.slice(0, 7)));
    if (!resumes) return remember(state, "expected");
    EXPECT_TRUE(same(state, recall("expected", state)));
  };
  for (const int stage : {0, 1, 3}) {
    on_ranks(3, [&] { run(stage, false); });
    on_ranks(3, [&] { run(stage, true); });
  }
}

TEST(Checkpoint, LoadsAtAnyWorldSizeStagePrecisionAndOffload) {
  // World size, stage, precision and offload, for saving and then for loading.
  auto rows = combinations({4, 4, 2, 2, 4, 4});
  for (size_t i = 0; i < rows.size(); ++i)
    rows[i].insert(rows[i].end(), {static_cast<int>(i / 3 % 2), static_cast<int>(i / 5 % 2)});
  rows.push_back({3, 2, 0, 0, 2, 3, 0, 0});
  rows.push_back({3, 2, 0, 0, 0, 0, 0, 0});
  for (const bool loads : {false, true}) {
    for (int size = 1; size <= 4; ++size) {
      on_ranks(size, [&] {
        for (const auto& row : rows) {
          const std::span side = std::span(row).subspan(loads ? 4 : 0);
          if (side[0] + 1 != size) continue;
          const std::string name = listing(row);
          SCOPED_TRACE(name);
          const Config config =
              config_of(side[1], kAdamW + (side[2] == 1 ? R"("bf16": {"enabled": true},)" : ""),
                        side[3] == 1 ? kOffload : "");
          const auto net = build(make_full_net, config, {}, loads ? 2 : 1);
          Engine engine(net, config);
          if (!loads) train(engine, *net, 2);
          if (!loads) engine.save_checkpoint(scratch() / name);
          if (loads) {
            EXPECT_EQ(engine.load_checkpoint(scratch() / name).steps, 2);
          }
          StateDict state = everything(engine, *net);
          // A frozen weight has no master, so loading it in 16 bits rounds it.
          if (row[6] == 1) state["down.weight"] = state["down.weight"].to(torch::kBFloat16);
          // Every rank takes the same batch, so the next step is the same at any world size.
          engine.backward(net->loss({}));
          engine.step();
          const StateDict next = engine.state_dict({.device = torch::kCPU});
          if (loads) {
            EXPECT_TRUE(same(state, recall(name + ".state", state)));
            EXPECT_TRUE(
                close(next, recall(name + ".next", next), row[2] + row[6] == 0 ? 1e-5 : 1e-2));
          } else {
            remember(state, name + ".state");
            remember(next, name + ".next");
          }
        }
      });
    }
  }
}

RANKS_TEST(Checkpoint, WeightsOnlyRefreshesTheMastersAndKeepsTheCounters, 3) {
  Engine saver(build(make_full_net), Config());
  saver.save_checkpoint(scratch() / "run");
  for (int stage = 0; stage <= 3; ++stage) {
    const Config config = config_of(stage, R"("bf16": {"enabled": true},)");
    const auto net = build(make_full_net, config, {}, 2);
    Engine engine(net, config, {.schedule = [](int64_t updates) { return updates < 1 ? 1 : 0; }});
    train(engine, *net, 1);
    if (stage % 2 == 0) {
      engine.load_checkpoint(scratch() / "run", {.weights_only = true});
    } else {
      load_weights(net, scratch() / "run");
    }
    train(engine, *net, 1);
    EXPECT_EQ(engine.steps(), 2);
    EXPECT_EQ(engine.optimizer_state(net->gain)["step"].item<int>(), 2);
    EXPECT_TRUE(same(engine.state_dict()["up.weight"], saver.state_dict()["up.weight"]));
    EXPECT_TRUE(same(net->up->weight, saver.state_dict()["up.weight"].to(torch::kBFloat16)));
  }
}

TEST(Checkpoint, APlugInOptimizersStateIsElasticToo) {
  const auto run = [](bool loads) {
    const auto net = build(make_net, Config(), {}, loads ? 2 : 1);
    Engine engine(net, Config(), {.optimizer = [](const ParameterGroup& group) {
                    return std::make_unique<torch::optim::Adam>(
                        group.parameters, torch::optim::AdamOptions().amsgrad(true).eps(1e-4));
                  }});
    if (loads) {
      engine.load_checkpoint(scratch() / "run");
      EXPECT_ERROR(Engine(build(make_net), Config()).load_checkpoint(scratch() / "run"), "plug-in",
                   "weights_only");
    } else {
      train(engine, *net, 2);
      engine.save_checkpoint(scratch() / "run");
    }
    engine.backward(net->loss({}));
    engine.step();
    const StateDict state = everything(engine, *net);
    if (!loads) return remember(state, "expected");
    EXPECT_TRUE(state.contains("gain/max_exp_avg_sq"));
    EXPECT_TRUE(close(state, recall("expected", state), 1e-6));
  };
  on_ranks(3, [&] { run(false); });
  on_ranks(2, [&] { run(true); });
}

TEST(Checkpoint, EachRankReadsOnlyWhatItNeeds) {
  const auto make = [] { return build([] { return nn::Linear(4096, 2049); }); };
  on_ranks(2, [&] { Engine(make(), Config()).save_checkpoint(scratch() / "run"); });
  on_ranks(4, [&] {
    Engine engine(make(), Config());
    const int64_t before = bytes_read();
    engine.load_checkpoint(scratch() / "run");
    // A quarter of the weights and both moments, once to check them and once to keep them.
    EXPECT_LT(bytes_read() - before, (2 * 3 * 8 + 8) << 20);
  });
}

size_t descriptors_under(const fs::path& folder) {
  const std::string prefix = fs::canonical(folder);
  return std::ranges::count_if(fs::directory_iterator("/proc/self/fd"), [&](const auto& entry) {
    std::error_code closed_since;
    return fs::read_symlink(entry, closed_since).native().starts_with(prefix);
  });
}

TEST(Checkpoint, OnlyTheRecentFilesStayOpen) {
  RecentFiles files;
  replace_file(scratch() / "held", "held");
  const auto held = files.open(scratch() / "held");
  for (size_t i = 0; i < 3 * RecentFiles::kMost; ++i) {
    const fs::path path = scratch() / text(i);
    replace_file(path, "");
    const auto file = files.open(path);
    EXPECT_EQ(file->path(), path);
    EXPECT_EQ(files.open(path), file);
  }
  EXPECT_EQ(descriptors_under(scratch()), RecentFiles::kMost + 1);
  EXPECT_EQ(held->read(0, 4), "held");
}

// An open file would keep its disk space after keep_last has deleted it.
RANKS_TEST(Checkpoint, ALoadLeavesNoFileOpen, 1, 3) {
  const fs::path folder = scratch() / text("run of ", world_size());
  Engine engine(build(make_full_net), Config());
  engine.save_checkpoint(folder);
  engine.load_checkpoint(folder);
  const auto other = build(make_full_net);
  load_weights(other, folder);
  EXPECT_EQ(descriptors_under(folder), 0);
}

RANKS_TEST(Checkpoint, TagsLatestListingAndKeepLast, 2) {
  const fs::path folder = scratch() / "run";
  const auto net = build(make_net);
  Engine engine(net, Config());
  EXPECT_ERROR(engine.load_checkpoint(folder), "no checkpoint");
  if (rank() == 0) write("run/notes/keep.txt", "mine");
  for (const char* tag : {"zebra", "", "best one", "zebra"}) {
    train(engine, *net, 1);
    engine.save_checkpoint(folder, {.tag = tag});
  }
  EXPECT_THAT(list_checkpoints(folder),
              testing::ElementsAre(folder / "step-2", folder / "best one", folder / "zebra"));
  EXPECT_EQ(engine.load_checkpoint(folder).steps, 4);
  EXPECT_EQ(engine.load_checkpoint(folder, {.tag = "best one"}).steps, 3);
  EXPECT_EQ(engine.load_checkpoint(folder / "step-2").steps, 2);
  EXPECT_ERROR(engine.load_checkpoint(folder, {.tag = "absent"}), "absent", "zebra");
  for (const char* tag : {"../out", ".hidden", "latest", "notes"})
    EXPECT_ERROR(engine.save_checkpoint(folder, {.tag = tag}), tag);
  EXPECT_ERROR(engine.save_checkpoint(folder, {.tag = text(rank())}), "same tag");
  EXPECT_ERROR(engine.save_checkpoint(folder, {.user_state = "{oops"}), "user_state");
  engine.save_checkpoint(folder, {.tag = "last", .keep_last = 2});
  EXPECT_THAT(list_checkpoints(folder), testing::ElementsAre(folder / "zebra", folder / "last"));
  EXPECT_TRUE(fs::exists(folder / "notes/keep.txt"));
  engine.backward(net->loss({}));
  EXPECT_ERROR(engine.save_checkpoint(folder), "between a backward pass and its update");

  Mesh().any(true);
  if (rank() == 0) write("run/latest", "../run/last\r\n");
  Mesh().any(true);
  EXPECT_ERROR(engine.load_checkpoint(folder), "latest", "not a plain file name");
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

RANKS_TEST(Checkpoint, SavingOnOneRankIsAnErrorThatNamesBothCalls, 2) {
  const auto net = build(make_net);
  Engine engine(net, Config());
  diverges_on_purpose();
  EXPECT_ERROR(rank() == 0 ? void(engine.save_checkpoint(scratch() / "run")) : void(net->loss({})),
               "save_checkpoint", "gather embed.weight");
  EXPECT_THAT(list_checkpoints(scratch() / "run"), testing::IsEmpty());
}

RANKS_TEST(Checkpoint, AnAsynchronousSaveHoldsTheStateAtItsCall, 1, 3) {
  const auto net = build(make_full_net);
  std::optional<Engine> engine(std::in_place, net, Config());
  train(*engine, *net, 1);
  const StateDict expected = everything(*engine, *net);
  engine->save_checkpoint(scratch() / "run", {.asynchronous = true});
  train(*engine, *net, 3);
  engine->load_checkpoint(scratch() / "run");
  EXPECT_TRUE(same(everything(*engine, *net), expected));
  engine->save_checkpoint(scratch() / "run", {.tag = "at the end", .asynchronous = true});
  engine.reset();
  EXPECT_TRUE(has_all(inspect_checkpoint(scratch() / "run"), {"at the end"}));
}

// Each released format version keeps a checkpoint here, which must open whole for ever.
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

RANKS_TEST(Checkpoint, AProgressCallbackThatThrowsNeverLeavesHalfALoad, 1, 3) {
  const auto net = build(make_net);
  Engine engine(net, config_of(3, kAdamW));
  train(engine, *net, 1);
  engine.save_checkpoint(scratch() / "run");
  const StateDict saved = engine.state_dict();
  const std::vector<double> next_losses = train(engine, *net, 2);
  const Progress cancel = [](int64_t /*done*/, int64_t /*total*/) {
    if (rank() == 0) fail("cancelled");
  };
  const std::string error = rank() == 0 ? "cancelled" : "";
  EXPECT_EQ(error_of([&] { engine.load_checkpoint(scratch() / "run", {.progress = cancel}); }),
            error);
  EXPECT_EQ(train(engine, *net, 2), next_losses);
  EXPECT_EQ(error_of([&] { load_weights(net, scratch() / "run", {.progress = cancel}); }), error);
  EXPECT_TRUE(same(engine.state_dict(), saved));
}

RANKS_TEST(Checkpoint, AfterAReadFailsHalfwayTheEngineNeitherStepsNorSaves, 1, 2) {
  for (const int stage : {0, 3}) {
    const fs::path folder = scratch() / text(world_size(), "-", stage);
    const auto net = build(make_net);
    Engine engine(net, config_of(stage, kAdamW));
    train(engine, *net, 1);
    const fs::path doomed = engine.save_checkpoint(folder, {.tag = "doomed"});
    engine.save_checkpoint(folder, {.tag = "intact"});
    const std::vector<double> next_losses = train(engine, *net, 2);
    // The last rank's files fail after they have been verified, and after the first weight is in.
    const Progress empty_the_files = [&](int64_t /*done*/, int64_t /*total*/) {
      for (const auto& entry : fs::directory_iterator(doomed)) {
        const bool own = has_all(entry.path().filename(), {text("-0000", rank(), "-")});
        if (own && rank() == world_size() - 1) fs::resize_file(entry, 0);
      }
    };
    EXPECT_ERROR(engine.load_checkpoint(doomed, {.progress = empty_the_files}), ".safetensors",
                 "partly overwritten");
    EXPECT_ERROR(train(engine, *net, 1), "engine.step", "load_checkpoint");
    EXPECT_ERROR(engine.save_checkpoint(folder), "save_checkpoint", "load_checkpoint");
    EXPECT_ERROR(save_weights(net, folder / "model.safetensors"), "load_checkpoint");
    engine.load_checkpoint(folder, {.tag = "intact"});
    EXPECT_EQ(train(engine, *net, 2), next_losses);
  }
}

}  // namespace
}  // namespace zeroshard::test
