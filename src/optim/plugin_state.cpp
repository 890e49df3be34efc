#include "optim/plugin_state.h"

#include <torch/serialize/archive.h>

#include "base/fail.h"

namespace zeroshard {

NamedTensors read_plugin_state(torch::optim::Optimizer& plugin) {
  if (plugin.state().empty()) return {};
  torch::serialize::OutputArchive written;
  plugin.state().begin()->second->serialize(written);
  std::stringstream bytes;
  written.save_to(bytes);
  torch::serialize::InputArchive archive;
  archive.load_from(bytes);
  NamedTensors state;
  for (const std::string& key : archive.keys()) {
    c10::IValue value;
    archive.read(key, value);
    if (value.isTensor()) {
      state.emplace_back(key, value.toTensor());
    } else if (value.isInt() || value.isDouble()) {
      state.emplace_back(
          key, at::scalar_tensor(value.toScalar(), value.isInt() ? at::kLong : at::kDouble));
    } else {
      fail("the plug-in optimizer's state has a member, ", key,
           ", that is neither a tensor nor a "
           "number. Keep only those in its OptimizerParamState.");
    }
  }
  return state;
}

void write_plugin_state(torch::optim::Optimizer& plugin, const NamedTensors& state) {
  // An optimizer creates its state object in its first step, and there is no other way to get one
  // of the right type. So take a step with a zero gradient, and then put the weights back.
  const at::Tensor weight = plugin.param_groups().front().params().front();
  const at::Tensor before = weight.clone();
  weight.mutable_grad() = at::zeros_like(weight);
  plugin.step();
  weight.mutable_grad().reset();
  weight.copy_(before);
  if (plugin.state().empty()) return;

  torch::serialize::OutputArchive written;
  for (const auto& [key, value] : state) {
    written.write(key, value.dim() == 0 ? c10::IValue(value.item()) : value.to(weight.options()));
  }
  std::stringstream bytes;
  written.save_to(bytes);
  torch::serialize::InputArchive archive;
  archive.load_from(bytes);
  plugin.state().begin()->second->serialize(archive);
}

}  // namespace zeroshard
