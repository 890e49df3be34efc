#include "optim/optimizer_state.h"

#include <ATen/ATen.h>

namespace zeroshard {

NamedVectors OptimizerState::by_name() const {
  if (plugin) {
    const NamedTensors state = loaded ? *loaded : plugin->state(listed);
    return {state.begin(), state.end()};
  }
  NamedVectors state = moments;
  // PyTorch's optimizers count steps in fp32, which stops at 2^24. They can load an fp64 count too.
  state.emplace_back("step", at::scalar_tensor(static_cast<double>(updates), at::kDouble));
  return state;
}

int64_t OptimizerState::bytes() const {
  int64_t total = master.bytes();
  for (const LocalVector& codes : encoded) total += codes.bytes();
  if (!encoded.empty()) return total;
  for (const auto& [name, values] : by_name()) total += values.is_scalar() ? 0 : values.bytes();
  return total;
}

}  // namespace zeroshard
