#include <map>
#include <thread>

#include "base/ranges.h"
#include "formats/hugging_face.h"
#include "formats/torch_file.h"
#include "support/twin.h"

namespace zeroshard::test {
namespace {

StateDict read_like(const fs::path& path, const StateDict& like) {
  std::map<std::string, Tensor> found;
  for (const StoredTensor& stored :
       fs::is_directory(path) ? read_model_folder(path) : read_weights_file(path)) {
    const Tensor values = torch::empty(stored.shape, stored.dtype);
    stored.read_into(values);
    found[stored.name] = values;
    for (const std::string& alias : stored.aliases) found[alias] = values;
  }
  StateDict state;
  for (const auto& item : like) {
    if (found.contains(item.key())) state.insert(item.key(), found[item.key()]);
  }
  return state;
}

/// Saves a checkpoint, and expects each consolidated format to equal the engine's state dict. Only
/// rank 0 consolidates, while the other ranks go on to their next collective.
void expect_consolidation(Engine& engine, const nn::Module& model) {
  const StateDict expected = engine.state_dict();
  const StateDict live = whole(const_cast<nn::Module&>(model));
  engine.save_checkpoint(scratch() / "run", {.keep_last = 1});
  if (rank() != 0) return;
  for (const char* name : {"model.safetensors", "model.pt", "folder"}) {
    consolidate(scratch() / "run", scratch() / name, {.max_file_bytes = 100});
    const StateDict found = read_like(scratch() / name, expected);
    EXPECT_TRUE(same(found, expected)) << name;
    for (const auto& item : found)
      EXPECT_TRUE(same(item.value().to(live[item.key()].scalar_type()), live[item.key()]));
  }
}

RANKS_TEST(Consolidate, EqualsTheStateDictWithAnUnusedLayerAndTwoGroups, 1, 2, 3, 4) {
  const auto make = [] {
    nn::Sequential layers;
    for (int i = 0; i < 2 * world_size(); ++i) layers->push_back(nn::Linear(3, 3));
    return bag([&](Bag& m) {
      m.register_module("layers", layers), m.register_module("unused", nn::Linear(4, 1));
    });
  };
  for (const auto& row : combinations({4, 2, 2})) {
    SCOPED_TRACE(listing(row));
    const Config config = config_of(
        row[0], (row[1] == 1 ? kSgd : kAdamW) +
                    (row[2] == 1 ? R"("fp16": {"enabled": true, "initial_scale_power": 8},)" : ""));
    const auto model = build(make, config);
    std::vector<ParameterGroup> groups{{.weight_decay = 0.1}, {.weight_decay = 0}};
    for (const Tensor& parameter : model->parameters())
      groups[2 - parameter.dim()].parameters.push_back(parameter);
    Engine engine(model, config, {.groups = row[1] == 1 ? groups : std::vector<ParameterGroup>()});
    for (int step = 0; step < 2; ++step) {
      const Tensor x = data({2, 3}, rank()).to(model->parameters()[0].scalar_type());
      engine.backward(model->children()[0]->as<nn::Sequential>()->forward(x).square().mean());
      EXPECT_TRUE(engine.step().applied);
    }
    expect_consolidation(engine, *model);
    const StateDict expected = engine.state_dict();
    if (rank() != 0) continue;
    const auto plain = make();
    load_weights(plain, scratch() / "run");
    EXPECT_TRUE(same(whole(plain), expected));
  }
}

RANKS_TEST(Consolidate, TwoScalarsInFp16SavedEveryStep, 1, 2, 3, 4) {
  for (int stage = 0; stage <= 3; ++stage) {
    const Config config =
        config_of(stage, kAdamW + R"("fp16": {"enabled": true, "initial_scale_power": 8},)");
    const auto model = build(
        [] {
          return bag([](Bag& m) { m.add("a", torch::ones({})), m.add("b", torch::zeros({})); });
        },
        config);
    Engine engine(model, config);
    for (int step = 0; step < 3; ++step) {
      engine.backward(((*model)["a"] * (rank() + 1) + (*model)["b"]).square());
      engine.step();
      expect_consolidation(engine, *model);
    }
  }
}

RANKS_TEST(Consolidate, PrimeSizesInThreeGroupsAreExact, 1, 2, 3, 4, 5, 6, 7) {
  const auto model = build([] {
    return bag([](Bag& m) {
      for (const auto& shape :
           std::vector<std::vector<int64_t>>{{2}, {3}, {13, 7}, {2, 3, 5, 7}, {101}}) {
        m.add(text("w", m.parameters().size()),
              torch::arange(static_cast<double>(element_count(shape))).view(shape).clone());
      }
      m.add("frozen", torch::rand({5}), false);
      m.register_module("norm", nn::BatchNorm1d(3));
    });
  });
  Engine engine(model, Config(),
                {.groups = {{{(*model)["w0"]}}, {{(*model)["w2"], (*model)["w3"]}}}});
  EXPECT_TRUE(same(engine.state_dict()["w3"].flatten(), torch::arange(210.0)));
  expect_consolidation(engine, *model);
}

RANKS_TEST(Consolidate, ANestedFileHasTheUsersStateTiesAndTheChosenDtype, 2) {
  const Config config = config_of(3, R"("fp16": {"enabled": true, "initial_scale_power": 8},)");
  const auto net = build(make_net, config);
  Engine engine(net, config);
  train(engine, *net, 2);
  engine.save_checkpoint(scratch() / "run",
                         {.user_state = R"({"epoch": 7, "notes": [1.5, null, true, "é"]})"});
  const StateDict live = whole(net);
  const fs::path file = scratch() / text(rank(), ".ckpt");
  consolidate(scratch() / "run", file, {.dtype = torch::kHalf, .nested = true});
  EXPECT_TRUE(same(read_like(file, live), live));
  const TorchFile opened(file);
  EXPECT_EQ(opened.member(opened.root(), "epoch").integer, 7);
  EXPECT_EQ(opened.member(opened.root(), "global_step").integer, 2);
  EXPECT_ERROR(consolidate(scratch() / "run", scratch() / "a.safetensors", {.nested = true}),
               ".pt");
  EXPECT_ERROR(consolidate(scratch() / "run", scratch() / "run/step-2/a.safetensors"),
               "inside the checkpoint");
}

TEST(Consolidate, StreamsInLittleMemoryAndReadsNoOptimizerState) {
  static constexpr int64_t kSide = 8192;
  on_ranks(2, [] {
    const auto table = build([] { return nn::Embedding(kSide, kSide); });
    Engine(table, config_of(3, kSgd)).save_checkpoint(scratch() / "run");
  });
  on_ranks(1, [] {
    for (const char* name : {"model.safetensors", "model.pt"}) {
      const MemoryMeter meter(torch::kCPU);
      const int64_t before = bytes_read();
      consolidate(scratch() / "run", scratch() / name);
      EXPECT_LT(meter.peak(), 32);
      EXPECT_LT(bytes_read() - before, 260 << 20);
    }
    const StateDict expected = whole(build([] { return nn::Embedding(kSide, kSide); }));
    for (const char* name : {"model.safetensors", "model.pt"}) {
      EXPECT_TRUE(read_like(scratch() / name, expected)["weight"].equal(expected["weight"]));
    }
  });
}

RANKS_TEST(Consolidate, SaveWeightsMayOutlastTheTimeoutWhileItMakesProgress, 2) {
  ::setenv("ZEROSHARD_TIMEOUT", "8", 1);
  const auto model = build([] {
    return bag([](Bag& m) {
      for (int i = 0; i < 50; ++i) m.add(text("w", i), torch::randn({3}));
    });
  });
  const Progress slowly = [](int64_t /*done*/, int64_t /*total*/) {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
  };
  save_weights(model, scratch() / "model.safetensors", "", {.progress = slowly});
  EXPECT_TRUE(fs::exists(scratch() / "model.safetensors"));
}

}  // namespace
}  // namespace zeroshard::test
