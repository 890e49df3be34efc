#include <span>

#include <zeroshard/models.h>

#include "base/json.h"
#include "support/checkpoints.h"
#include "support/language.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

TEST(Checkpoint, ResumingInANewProcessEqualsNotStopping) {
  const auto run = [](int stage, bool resumes) {
    const Config config = config_of(
        stage,
        kAdamW + R"("fp16": {"enabled": true, "initial_scale_power": 17, "loss_scale_window": 2},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 20}},)");
    const auto net = build(make_full_net, config, {}, resumes ? 2 : 1);
    Engine engine(net, config, {.groups = {{{net->gain}, resumes ? 0.5 : 0.05}}});
    torch::manual_seed(rank() + (resumes ? 100 : 0));
    // Each epoch visits five samples in a shuffled order. The position is saved as user state.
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
  // Each row picks a world size, stage, precision and offload for saving, and then the same four
  // for loading.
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
          // A frozen weight has no fp32 master copy, so loading it in 16 bits rounds it.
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
    // Empty the last rank's files after they have been verified and the first weight has been
    // loaded.
    const Progress empty_the_files = [&](int64_t /*done*/, int64_t /*total*/) {
      for (const auto& entry : fs::directory_iterator(doomed)) {
        const bool own = has_all(entry.path().filename(), {text("-0000", rank(), "-")});
        if (own && rank() == world_size() - 1) fs::resize_file(entry, 0);
      }
    };
    EXPECT_ERROR(engine.load_checkpoint(doomed, {.progress = empty_the_files}), ".safetensors",
                 "partly overwritten");
    EXPECT_ERROR(train(engine, *net, 1), "step cannot go on", "load_checkpoint");
    EXPECT_ERROR(engine.save_checkpoint(folder), "save_checkpoint", "load_checkpoint");
    EXPECT_ERROR(save_weights(net, folder / "model.safetensors"), "load_checkpoint");
    engine.load_checkpoint(folder, {.tag = "intact"});
    EXPECT_EQ(train(engine, *net, 2), next_losses);
  }
}

TEST(MeshCheckpoint, LoadsAtAnyDegreeAndConsolidatesUnsplit) {
  struct Layout {
    int ranks, degree, shards;
  };
  const std::array<Layout, 5> layouts{{{4, 2, 2}, {1, 1, 1}, {3, 3, 1}, {4, 1, 2}, {4, 2, 1}}};
  const auto everything = [](Engine& engine, const nn::Module& model) {
    StateDict state = engine.state_dict();
    for (const auto& item : model.named_parameters())
      state.insert(item.key() + "/moment", engine.optimizer_state(item.value())["exp_avg"]);
    return state;
  };
  for (int from = 0; from < std::ssize(layouts); ++from) {
    const fs::path folder = scratch() / text(from);
    const auto job = [&](int index, bool saves) {
      SCOPED_TRACE(text(from, " to ", index));
      const Layout layout = layouts.at(index);
      on_ranks(layout.ranks, [&] {
        const Config config =
            config_of(index == 4 ? 0 : 3 - index % 3, kAdamW, shards_over(layout.shards));
        const ModelConfig shape = odd_model(from == 4);
        const auto model = build_on(Mesh({layout.degree}), shape, config, saves ? 1 : 2);
        Engine engine(model, config);
        if (saves) {
          train_language(engine, *model, 2);
          engine.save_checkpoint(folder, {.model_config = shape.json()});
          const StateDict state = everything(engine, *model);
          if (rank() == 0) torch::save(state.values(), (folder / "expected").string());
          if (rank() == 0) consolidate(folder, folder / "model");
          Mesh().any(true);
          EXPECT_TRUE(same(whole(models::from_pretrained(folder / "model")), engine.state_dict()));
          return;
        }
        std::vector<double> progress;
        engine.load_checkpoint(folder, {.progress = [&](int64_t done, int64_t total) {
                                 progress.push_back(static_cast<double>(done) / total);
                               }});
        EXPECT_TRUE(std::ranges::is_sorted(progress) && progress.size() > 2 &&
                    progress.back() == 1);
        std::vector<Tensor> expected;
        torch::load(expected, (folder / "expected").string(), torch::kCPU);
        for (size_t i = 0; const auto& item : everything(engine, *model))
          EXPECT_TRUE(same(item.value(), expected.at(i++))) << item.key();
        Engine loaded(
            models::from_pretrained(folder / "model", {.build = {.init = {.mesh = engine.mesh()}}}),
            config);
        EXPECT_TRUE(same(loaded.state_dict(), engine.state_dict()));
      });
    };
    job(from, true);
    for (int step = 1; step <= (full() ? 5 : 2); ++step) job((from + step) % 5, false);
  }
}

}  // namespace
}  // namespace zeroshard::test
