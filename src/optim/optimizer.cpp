#include "optim/optimizer.h"

#include <torch/serialize/archive.h>

#include "base/fail.h"

namespace zeroshard {
namespace {

using Kind = OptimizerSettings::Kind;

// A torch::optim state shows its members only to an archive.
NamedTensors plugin_state(const ParameterState& slot) {
  if (slot.plugin->state().empty()) return {};
  torch::serialize::OutputArchive written;
  slot.plugin->state().begin()->second->serialize(written);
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

void restore_plugin(ParameterState& slot, const NamedTensors& state) {
  // Only a step makes a state of the optimizer's own type.
  const at::Tensor weight = slot.plugin->param_groups().front().params().front();
  const at::Tensor before = weight.clone();
  weight.mutable_grad() = at::zeros_like(weight);
  slot.plugin->step();
  weight.mutable_grad().reset();
  weight.copy_(before);
  if (slot.plugin->state().empty()) return;

  torch::serialize::OutputArchive written;
  for (const auto& [key, value] : state) {
    written.write(key, value.dim() == 0 ? c10::IValue(value.item()) : value.to(weight.options()));
  }
  std::stringstream bytes;
  written.save_to(bytes);
  torch::serialize::InputArchive archive;
  archive.load_from(bytes);
  slot.plugin->state().begin()->second->serialize(archive);
}

}  // namespace

Optimizer::Optimizer(const Settings& settings, ProcessGroups& mesh_groups,
                     const EngineOptions& options)
    : settings_(settings), mesh_groups_(mesh_groups), factory_(options.optimizer) {
  const Group standard{settings.optimizer.rate.value_or(0), settings.optimizer.weight_decay};
  for (const ParameterGroup& group : options.groups) {
    groups.push_back({group.learning_rate.value_or(standard.rate),
                      group.weight_decay.value_or(standard.weight_decay)});
    if (!(groups.back().rate >= 0 && groups.back().weight_decay >= 0)) {
      fail("parameter group ", groups.size() - 1, " has a negative rate or decay. Give 0 or more.");
    }
  }
  groups.push_back(standard);
}

std::string Optimizer::kind() const {
  if (factory_) return "plug-in";
  return settings_.optimizer.kind == Kind::kAdam ? "Adam" : "SGD";
}

void Optimizer::plug_in(ParameterState& slot) const {
  const Group& group = groups[slot.group];
  slot.plugin = factory_({{slot.weight()}, group.rate, group.weight_decay});
  if (!slot.plugin) fail("EngineOptions::optimizer returned null. Return an optimizer.");
}

void Optimizer::prepare(ParameterState& slot) const {
  const Page& page = *slot.page;
  const int64_t count = page.range().size();
  const bool mixed = slot.master_dtype != page.dtype();
  const bool uploads = settings_.offload_optimizer && !page.home.offloaded;
  const at::Device place = settings_.offload_optimizer ? at::kCPU : mesh_groups_.device();
  // LibTorch rounds pinned memory up to a power of two, so only what is uploaded is pinned.
  if (mixed) {
    slot.master = allocate(count, slot.master_dtype, place).copy_(page.local());
  } else if (uploads) {
    slot.master =
        allocate_pinned(count, slot.master_dtype, mesh_groups_.device()).copy_(page.local());
  }
  if (factory_) return plug_in(slot);

  std::vector<std::string> names;
  if (settings_.optimizer.kind == Kind::kAdam) names = {"exp_avg", "exp_avg_sq"};
  if (settings_.optimizer.momentum != 0) names = {"momentum_buffer"};
  for (const std::string& name : names)
    slot.moments.emplace_back(name, allocate(count, slot.master_dtype, place).zero_());
}

UpdateRule Optimizer::rule(const ParameterState& slot, double rate, double scale) const {
  const OptimizerSettings& optimizer = settings_.optimizer;
  const double decay = groups[slot.group].weight_decay;
  UpdateRule rule{.gradient_scale = scale,
                  .coupled_decay = optimizer.decoupled_decay ? 0 : decay,
                  .shrink = optimizer.decoupled_decay ? 1 - rate * decay : 1,
                  .step_size = rate};
  if (optimizer.kind == Kind::kSgd) {
    rule.kind = optimizer.momentum == 0 ? UpdateRule::Kind::kSgd : UpdateRule::Kind::kSgdMomentum;
    rule.keep_first = optimizer.momentum;
    rule.take_first = slot.updates == 1 ? 1 : 1 - optimizer.dampening;
    rule.nesterov = optimizer.nesterov;
    return rule;
  }
  const auto [beta1, beta2] = optimizer.betas;
  rule.keep_first = beta1;
  rule.take_first = 1 - beta1;
  rule.keep_second = beta2;
  rule.take_second = 1 - beta2;
  rule.epsilon = optimizer.epsilon;
  if (optimizer.bias_correction) {
    rule.step_size /= 1 - std::pow(beta1, slot.updates);
    rule.second_correction = 1 / std::sqrt(1 - std::pow(beta2, slot.updates));
  }
  return rule;
}

void Optimizer::update(ParameterState& slot, double rate, double scale) {
  ++slot.updates;
  slot.blank = false;
  const at::Tensor shard = slot.page->local();
  UpdateTensors tensors{.weight = slot.weight(),
                        .gradient = slot.gradient.narrow(0, 0, shard.numel())};
  const bool uploads = settings_.offload_optimizer && !slot.page->home.offloaded;
  if (slot.master_dtype != shard.scalar_type()) {
    // LibTorch reuses pinned memory once the copy from it is over, so few of these exist at a time.
    tensors.rounded =
        uploads ? allocate_pinned(shard.numel(), shard.scalar_type(), mesh_groups_.device())
                : shard;
  }
  if (slot.plugin) {
    auto& group = slot.plugin->param_groups().front();
    group.options().set_lr(rate);
    group.params().front().mutable_grad() = tensors.gradient.to(slot.master_dtype) * scale;
    slot.plugin->step();
    group.params().front().mutable_grad().reset();
    if (tensors.rounded.defined()) tensors.rounded.copy_(tensors.weight);
  } else {
    if (!slot.moments.empty()) tensors.first = slot.moments.front().second;
    if (slot.moments.size() > 1) tensors.second = slot.moments.back().second;
    fused_update(rule(slot, rate, scale), tensors);
  }
  if (uploads) {
    // The copy runs while the CPU updates the next parameter.
    uploaded_ = mesh_groups_.copies.run([&] {
      shard.copy_(tensors.rounded.defined() ? tensors.rounded : tensors.weight,
                  /*non_blocking=*/true);
    });
  }
  slot.bump_version();
}

void Optimizer::finish() { std::exchange(uploaded_, {}).block_host(); }

NamedTensors Optimizer::state(const ParameterState& slot) {
  if (slot.plugin) return plugin_state(slot);
  NamedTensors state = slot.moments;
  // PyTorch's optimizers count steps in fp32, which stops at 2^24; fp64 loads into that as well.
  state.emplace_back("step", at::scalar_tensor(static_cast<double>(slot.updates), at::kDouble));
  return state;
}

void Optimizer::restore(ParameterState& slot, const NamedTensors& state) const {
  if (slot.plugin) {
    plug_in(slot);
    if (!state.empty()) restore_plugin(slot, state);
    return;
  }
  const auto find = [&](std::string_view name) {
    const auto found = std::ranges::find(state, name, &NamedTensors::value_type::first);
    return found == state.end() ? at::zeros({}) : found->second;
  };
  slot.blank = false;
  slot.updates = find("step").item<int64_t>();
  for (const auto& [name, moment] : slot.moments) {
    const at::Tensor saved = find(name);
    if (!saved.is_same(moment)) moment.copy_(saved);
  }
}

}  // namespace zeroshard
