#include "device/swap_file.h"

#include <random>

#include "support/checkpoints.h"
#include "support/faults.h"
#include "support/large.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Disk, AnyRangeReadsWhatWasLastWrittenThere, 1) {
  const auto file = SwapFile::in(scratch() / "swap", 1 << 16);
  std::mt19937 draw(3);
  for (int round = 0; round < 3; ++round) {
    // The space of the last round's vector is used again, and must read as zeros.
    const LocalVector vector = file->allocate(20001, at::kShort, at::kCPU);
    const Tensor expected = torch::zeros({20001}, at::kShort);
    for (int i = 0; i < 30; ++i) {
      const auto [begin, end] =
          std::minmax<int64_t>({int64_t(draw() % 20002), int64_t(draw() % 20002)});
      ASSERT_TRUE(same(vector[{begin, end}].load(), expected.slice(0, begin, end)));
      vector[{begin, end}].copy_from(expected.slice(0, begin, end).random_(1000));
    }
    EXPECT_TRUE(same(vector.load(), expected));
  }
  EXPECT_TRUE(fs::is_empty(scratch() / "swap"));
  EXPECT_ERROR(file->allocate(int64_t{1} << 42, at::kByte, at::kCPU), "nvme_path", "no room");
}

RANKS_TEST(Disk, TrainingAndResumingGiveTheBitsOfAJobInMemory, 1, 3) {
  const std::vector<std::string> places{offloading("nvme", "nvme"), offloading("nvme", "none"),
                                        offloading("cpu", "nvme"), offloading("nvme", "cpu")};
  const std::vector<std::string> optimizers{kAdamW, kAdamW8bit, kSgd};
  for (const auto& choice : combinations({4, 3, 2, 2})) {
    const std::string keys = optimizers[choice[1]] + (choice[2] == 0 ? "" : kTwoMicroBatches) +
                             (choice[3] == 0 ? "" : R"("bf16": {"enabled": true},)") +
                             small_window();
    SCOPED_TRACE(keys + places[choice[0]]);
    const auto run = [&](const std::string& place, bool resumes) {
      const Config config = config_of(
          3, keys + R"("communication_data_type": "fp32", "gradient_clipping": 0.1,)", place);
      const auto model = build_on(Mesh(), wide_model(true), config, resumes ? 2 : 1);
      Engine engine(model, config);
      if (resumes) {
        engine.load_checkpoint(scratch() / "run");
      } else {
        train_language(engine, *model, 2);
        engine.save_checkpoint(scratch() / "run", {.asynchronous = true});
      }
      train_language(engine, *model, 2);
      EXPECT_EQ(engine.stats().disk.bytes > 0, !place.empty());
      return everything(engine, *model);
    };
    const StateDict expected = run("", false);
    EXPECT_TRUE(same(run(places[choice[0]], false), expected));
    EXPECT_TRUE(same(run(places[choice[0]], true), expected));
  }
}

RANKS_TEST(Disk, SplitWeightsAreSavedAndGuardedFromDisk, 4) {
  const Config config = config_of(3, kAdamW + small_window(), offloading("nvme", "nvme"));
  const auto model = build_on(Mesh({2}), wide_model(false), config);
  Engine engine(model, config);
  train_language(engine, *model, 1);
  {
    const GatheredParameters guard(model, 0);
    const torch::NoGradGuard no_grad;
    model->parameters().back().fill_(3);
  }
  const StateDict state = engine.state_dict({.device = torch::kCPU});
  EXPECT_EQ(state.back().value().min().item<float>(), 3);
  const auto plain = models::from_config(wide_model(false));
  load_weights(plain, engine.save_checkpoint(scratch() / "run"));
  EXPECT_TRUE(same(whole(plain), state));
}

RANKS_TEST(Disk, AStepReadsAtMost24BytesOfEachParameterAndWrites16, 1) {
  const Config config = config_of(3, kAdamW, offloading("nvme", "nvme"));
  const auto model = build_on(Mesh(), ModelConfig::preset("llama-tiny"), config);
  Engine engine(model, config);
  train_language(engine, *model, 2);
  const DiskStats before = engine.stats().disk;
  train_language(engine, *model, 1);
  const DiskStats after = engine.stats().disk;
  const double parameters = static_cast<double>(after.bytes) / 16;
  EXPECT_LT(after.bytes_read - before.bytes_read, 24 * parameters);
  // Each of a parameter's four vectors is written in whole blocks.
  const double padding =
      4.0 * File::kDirectAlignment * static_cast<double>(model->parameters().size());
  EXPECT_NEAR(after.bytes_written - before.bytes_written, 16 * parameters, padding);
}

RANKS_TEST(Disk, AFailureIsAnErrorThatLeavesTheLastCheckpointWhole, 1) {
  const Config config = config_of(3, kAdamW + small_window(), offloading("nvme", "nvme"));
  for (const bool of_reads : {true, false}) {
    const auto model = build_on(Mesh(), wide_model(true), config);
    Engine engine(model, config);
    train_language(engine, *model, 1);
    const fs::path saved = engine.save_checkpoint(scratch() / "run");
    of_reads ? break_reads(true) : arm_fault(Fault::kDiskFull, 5);
    EXPECT_ERROR(train_language(engine, *model, 1), "nvme_path", "last checkpoint",
                 of_reads ? "Input/output error" : "No space left");
    break_reads(false);
    arm_fault(Fault::kDiskFull, 0);
    engine.zero_grad();
    EXPECT_ERROR(engine.save_checkpoint(scratch() / "run"), "nvme_path");
    EXPECT_NO_THROW(inspect_checkpoint(saved));
  }
}

TEST(Disk, AKilledJobLeavesNoFiles) {
  const auto ended = run_ranks(1, [] {
    const Config config = config_of(3, kAdamW, offloading("nvme", "nvme"));
    const auto model = build_on(Mesh(), wide_model(true), config);
    Engine engine(model, config);
    arm_fault(Fault::kKill, 3);
    train_language(engine, *model, 1);
  });
  EXPECT_EQ(ended.front().code, 137);
  EXPECT_TRUE(fs::is_empty(scratch() / "swap"));
}

RANKS_TEST(Disk, SpaceIsCheckedBeforeAnythingIsWritten, 2) {
  const Config config = config_of(3, kAdamW, offloading("nvme", "nvme"));
  const auto huge =
      build([] { return nn::Linear(nn::LinearOptions(1 << 24, 1 << 24).bias(false)); }, config);
  EXPECT_ERROR(Engine(huge, config), "the offloaded state needs", "MiB free", "nvme_path");
  EXPECT_ERROR(save_checkpoint(huge, scratch() / "run"), "MiB free");
  const auto rmsprop = [](const ParameterGroup& group) {
    return std::make_unique<torch::optim::RMSprop>(group.parameters);
  };
  EXPECT_ERROR(Engine(make_net(), config, {.optimizer = rmsprop}), "nvme", "RMSprop");
}

RANKS_TEST(Disk, AFolderInMemoryIsRefused, 1) {
  EXPECT_ERROR(SwapFile::in("/dev/shm", 1 << 20), "nvme_path", "/dev/shm");
}

RANKS_TEST(Disk, AFileSystemNeedsNoFallocate, 2) {
  remove_fallocate();
  const std::string disk =
      text(R"("offload_optimizer": {"device": "nvme", "nvme_path": )", scratch(), "},");
  expect_twin(make_net, net_loss, config_of(3, kAdamW, disk));
}

}  // namespace
}  // namespace zeroshard::test
