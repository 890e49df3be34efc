#pragma once

#include "support/twin.h"

namespace zeroshard::test {

/// A Net with a frozen weight, a floating-point buffer and an integer buffer.
inline std::shared_ptr<Net> make_full_net() {
  auto net = make_net();
  net->down->weight.set_requires_grad(false);
  net->register_buffer("statistics", torch::rand({3}));
  net->register_buffer("count", torch::randint(1000, {2}));
  return net;
}

/// Returns the model's full weights, buffers and optimizer state, on the CPU.
inline StateDict everything(Engine& engine, const nn::Module& model) {
  StateDict state = engine.state_dict({.device = torch::kCPU});
  for (const auto& parameter : model.named_parameters()) {
    if (!parameter.value().requires_grad()) continue;
    for (const auto& item : engine.optimizer_state(parameter.value()))
      state.insert(parameter.key() + "/" + item.key(), item.value().cpu());
  }
  return state;
}

// A test that runs several jobs saves the expected state in one job, and reads it in the next.
inline void remember(const StateDict& state, const std::string& name) {
  if (rank() == 0) torch::save(state.values(), (scratch() / name).string());
}
inline StateDict recall(const std::string& name, const StateDict& like) {
  std::vector<Tensor> values;
  torch::load(values, (scratch() / name).string());
  StateDict state;
  for (size_t i = 0; i < like.size(); ++i) state.insert(like[i].key(), values.at(i));
  return state;
}

}  // namespace zeroshard::test
