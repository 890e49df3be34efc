#include "parameter/parallel_read.h"

#include <fstream>
#include <latch>

#include "parameter/init_ops.h"
#include "parameter/materialize.h"
#include "support/common.h"

namespace zeroshard::test {
namespace {

int64_t read_calls() {
  std::ifstream counts("/proc/self/io");
  for (std::string word; counts >> word && word != "syscr:";) {
  }
  int64_t calls = 0;
  counts >> calls;
  return calls;
}

std::shared_ptr<Bag> matrices(int64_t rows) {
  return bag([&](Bag& module) {
    for (int i = 0; i < 3; ++i) module.add(text("w", i), torch::empty({rows, 1021}).normal_());
  });
}

/// Gives each parameter a file whose reads run `on_read`.
std::vector<ParameterPtr> reading(Bag& module, const std::function<void()>& on_read) {
  std::vector<ParameterPtr> parameters;
  for (const Tensor& tensor : module.parameters()) {
    const ParameterPtr& parameter = parameters.emplace_back(ShardedParameter::of(tensor)->share());
    const auto read = [on_read](std::span<char> out, int64_t /*first*/) {
      on_read();
      std::ranges::fill(out, 0);
    };
    parameter->record(Region({0, tensor.numel()}), file_op("read", {.read = read}));
  }
  return parameters;
}

RANKS_TEST(Loading, ARankReadsItsShareOnceAndInLargePieces, 2) {
  const auto make = [] { return matrices(4099); };
  const auto saved = build(make);
  save_weights(saved, scratch() / "model.safetensors");
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    const auto model = build(make, Config(), {.dtype = dtype}, /*seed=*/2);
    const int64_t calls_before = read_calls();
    const int64_t bytes_before = bytes_read();
    load_weights(model, scratch() / "model.safetensors");
    const double share = 3 * 4099 * 1021 * 4 / 2.0;
    EXPECT_NEAR(bytes_read() - bytes_before, share, share / 100);
    // Pieces of 256 KiB would take a hundred. Some calls are for the header, and for this count.
    EXPECT_LE(read_calls() - calls_before, 25);
    EXPECT_TRUE(same(local_shard((*model)["w1"]), local_shard((*saved)["w1"]).to(dtype)));
  }
}

RANKS_TEST(Loading, SeveralReadsAreInFlightAndProgressIsReported, 1) {
  const auto model = build([] { return matrices(5); });
  // No read returns before all three have begun.
  std::latch begun(3);
  std::vector<int64_t> reports;
  materialize(reading(*model, [&] { begun.arrive_and_wait(); }),
              [&](int64_t done, int64_t total) { reports.push_back(3 * done / total); });
  EXPECT_THAT(reports, testing::ElementsAre(1, 2, 3));
}

RANKS_TEST(Loading, AFailedReadIsThrownAndCanBeRepeated, 1) {
  const auto model = build([] { return matrices(5); });
  std::atomic<bool> is_broken = true;
  const auto parameters = reading(*model, [&] {
    if (is_broken) fail("the disk is gone");
  });
  EXPECT_ERROR(materialize(parameters), "the disk is gone");
  is_broken = false;
  EXPECT_TRUE(same(whole((*model)["w2"]), torch::zeros({5, 1021})));
}

RANKS_TEST(Loading, OnlyALongLoadPrintsItsProgress, 1) {
  testing::internal::CaptureStderr();
  print_progress()(1 << 30, int64_t{4} << 30);
  print_progress(std::chrono::milliseconds(0))(int64_t{2} << 30, int64_t{4} << 30);
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "zeroshard: loading the weights: 50% of 4 GiB\n");
}

}  // namespace
}  // namespace zeroshard::test
