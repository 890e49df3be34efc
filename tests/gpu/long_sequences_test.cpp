// The memory of long sequences on GPUs, by the simulator's counts.

#include "device/offloaded_activation.h"
#include "gpu/simulated.h"

namespace zeroshard::test {
namespace {

class SimulatedLongSequences : public OnSimulator {};

TEST_F(SimulatedLongSequences, OffloadedInputsLeaveTheDeviceAndReturnAheadOfBackward) {
  on_ranks(1, [] {
    constexpr int kBlocks = 12;
    const Config config = config_of(3, R"("zeroshard": {"offload_activations": true},)");
    nn::Linear layer = build([] { return nn::Linear(16, 16); }, config);
    Engine engine(layer, config);
    Tensor x = data({1 << 14, 16}, 0);  // 1 MiB
    const MemoryMeter meter;
    const Counts before = counts();
    for (int i = 0; i < kBlocks; ++i)
      x = recompute([layer](const Tensor& given) mutable { return layer(given).tanh(); }, x);
    EXPECT_LT(meter.now(), 1.1);
    engine.backward(x.sum());
    EXPECT_LT(meter.peak(), kBlocks * 0.75);
    EXPECT_EQ(counts().host_syncs, before.host_syncs);
    EXPECT_GE(counts().overlapped_copies - before.overlapped_copies, 2 * (kBlocks - 1));
    EXPECT_LT(counts().peak_pinned_bytes, (kBlocks + 1) << 20);
  });
}

TEST_F(SimulatedLongSequences, AnOffloadedActivationKeepsItsLayoutAndNoticesAWrite) {
  on_ranks(1, [] {
    const Tensor transposed = data({40, 30}, 0).t();
    const auto first = OffloadedActivation::start(transposed);
    const Tensor written = data({40, 30}, 1);
    const auto second = OffloadedActivation::start(written);
    written.unsafeGetTensorImpl()->bump_version();
    EXPECT_ERROR(second->fetch(), "changed in place");
    for (int i = 0; i < 2; ++i) {
      const Tensor fetched = first->fetch();
      EXPECT_EQ(fetched.strides(), transposed.strides());
      EXPECT_TRUE(same(fetched, transposed));
    }
  });
}

}  // namespace
}  // namespace zeroshard::test
