#include "optim/elementwise_check.h"

#include <ATen/ATen.h>

#include "base/fail.h"
#include "device/random_state.h"

namespace zeroshard {

void require_elementwise(
    const std::function<std::unique_ptr<torch::optim::Optimizer>(const at::Tensor&)>& make,
    at::Device device) {
  constexpr int64_t kSide = 8;
  constexpr int64_t kWatched = kSide * kSide / 2;
  const PlainTensors plain;
  const RandomState random(device);
  // Returns how far the first elements move, when the others and their gradients have this scale.
  const auto movement = [&](at::IntArrayRef shape, double scale) {
    const auto values = [&](int seed) {
      const at::Tensor all = at::arange(kSide * kSide, at::kFloat).mul_(seed).sin_();
      all.slice(0, kWatched).mul_(scale);
      return all.view(shape).to(device);
    };
    const at::Tensor weight = values(1);
    const auto optimizer = make(weight);
    if (!optimizer) fail("EngineOptions::optimizer returned null. Return an optimizer.");
    optimizer->param_groups().front().options().set_lr(0.1);
    for (int step = 0; step < 3; ++step) {
      weight.mutable_grad() = values(2 + step);
      optimizer->step();
    }
    // An optimizer that adds noise must draw the same in each trial, and the program what it would
    // have drawn without the trials.
    random.restore();
    return (weight - values(1)).view(-1).slice(0, 0, kWatched).cpu();
  };
  const at::Tensor flat = movement({kSide * kSide}, 1);
  const auto moves_alike = [&](const at::Tensor& other) {
    return at::allclose(flat, other, 1e-4, 1e-6, /*equal_nan=*/true);
  };
  if (moves_alike(movement({kSide * kSide}, 100)) && moves_alike(movement({kSide, kSide}, 1)))
    return;
  fail(
      "the optimizer from EngineOptions::optimizer does not update every element independently, "
      "so it would train shards wrongly. Use one that does, such as AdamW, SGD or RMSprop.");
}

}  // namespace zeroshard
