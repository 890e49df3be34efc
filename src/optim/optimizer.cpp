#include "optim/optimizer.h"

#include <ATen/ATen.h>

#include "base/fail.h"
#include "optim/plugin_state.h"

namespace zeroshard {

NamedTensors OptimizerState::by_name() const {
  if (plugin) return read_plugin_state(*plugin);
  NamedTensors state = moments;
  // PyTorch's optimizers count steps in fp32, which stops at 2^24. They can load an fp64 count too.
  state.emplace_back("step", at::scalar_tensor(static_cast<double>(updates), at::kDouble));
  return state;
}

std::string Optimizer::kind() const {
  if (factory_) return "plug-in";
  return plan_.optimizer.kind == OptimizerSettings::Kind::kAdam ? "Adam" : "SGD";
}

void Optimizer::make_plugin(const ShardedParameter& parameter, OptimizerState& state) const {
  state.plugin = factory_(state.weight(parameter), groups_[state.group]);
  if (!state.plugin) fail("EngineOptions::optimizer returned null. Return an optimizer.");
}

void Optimizer::prepare(const ShardedParameter& parameter, OptimizerState& state) const {
  const int64_t count = parameter.range().size();
  const at::ScalarType dtype = plan_.master_dtype(parameter.dtype());
  const at::Device place = plan_.optimizer_tier == Tier::kHost ? at::kCPU : parameter.device();
  if (plan_.needs_master(parameter.dtype())) {
    // LibTorch rounds pinned memory up to a power of two, so pin only a master that is uploaded as
    // it is. A master in another dtype is uploaded through a rounded copy.
    state.master = dtype == parameter.dtype() ? allocate_pinned(count, dtype, parameter.device())
                                              : allocate(count, dtype, place);
    const bool was_rounded = dtype != parameter.dtype() && parameter.has_unrounded();
    state.master.copy_(was_rounded ? parameter.unrounded() : parameter.shard());
  }
  if (factory_) make_plugin(parameter, state);

  std::vector<std::string> names;
  if (!factory_ && plan_.optimizer.kind == OptimizerSettings::Kind::kAdam)
    names = {"exp_avg", "exp_avg_sq"};
  if (!factory_ && plan_.optimizer.momentum != 0) names = {"momentum_buffer"};
  state.moments.clear();
  for (const std::string& name : names)
    state.moments.emplace_back(name, allocate(count, dtype, place).zero_());
  state.prepared = true;
}

UpdateRule Optimizer::rule(const OptimizerState& state, double rate, double scale) const {
  const OptimizerSettings& optimizer = plan_.optimizer;
  const double decay = groups_[state.group].weight_decay;
  UpdateRule rule{.gradient_scale = scale,
                  .coupled_decay = optimizer.decoupled_decay ? 0 : decay,
                  .shrink = optimizer.decoupled_decay ? 1 - rate * decay : 1,
                  .step_size = rate};
  if (optimizer.kind == OptimizerSettings::Kind::kSgd) {
    rule.kind = optimizer.momentum == 0 ? UpdateRule::Kind::kSgd : UpdateRule::Kind::kSgdMomentum;
    rule.keep_first = optimizer.momentum;
    rule.take_first = state.updates == 1 ? 1 : 1 - optimizer.dampening;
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
    rule.step_size /= 1 - std::pow(beta1, state.updates);
    rule.second_correction = 1 / std::sqrt(1 - std::pow(beta2, state.updates));
  }
  return rule;
}

void Optimizer::update(const ShardedParameter& parameter, OptimizerState& state,
                       const at::Tensor& gradient, double rate, double scale) {
  ++state.updates;
  state.moments_are_zero = false;
  const at::Tensor shard = parameter.shard();
  Update tensors{.rule = rule(state, rate, scale),
                 .weight = state.master.defined() ? state.master : shard,
                 .gradient = gradient.narrow(0, 0, shard.numel())};
  if (tensors.weight.scalar_type() != shard.scalar_type()) {
    // LibTorch reuses pinned memory once the copy from it is over, so few of these exist at a time.
    tensors.rounded = plan_.uploads_weights()
                          ? allocate_pinned(shard.numel(), shard.scalar_type(), parameter.device())
                          : shard;
  }
  if (state.plugin) {
    auto& group = state.plugin->param_groups().front();
    group.options().set_lr(rate);
    group.params().front().mutable_grad() =
        tensors.gradient.to(tensors.weight.scalar_type()) * scale;
    state.plugin->step();
    group.params().front().mutable_grad().reset();
    if (tensors.rounded.defined()) tensors.rounded.copy_(tensors.weight);
  } else {
    if (!state.moments.empty()) tensors.first = state.moments.front().second;
    if (state.moments.size() > 1) tensors.second = state.moments.back().second;
    tensors.weight.is_cpu() ? fused_update({&tensors, 1}) : queued_.push_back(tensors);
  }
  if (plan_.uploads_weights()) {
    // The copy runs while the CPU updates the next parameter.
    const SideStream& stream = parameter.groups().uploads;
    uploads_[&stream] = stream.run([&] {
      shard.copy_(tensors.rounded.defined() ? tensors.rounded : tensors.weight,
                  /*non_blocking=*/true);
    });
  }
}

void Optimizer::finish_updates() {
  fused_update(std::exchange(queued_, {}));
  for (const auto& [stream, latest] : std::exchange(uploads_, {})) latest.block_stream();
}

std::optional<std::set<std::string>> Optimizer::plugin_keys(size_t group, at::Device device) const {
  if (!factory_) return std::nullopt;
  const at::Tensor weight = at::zeros({1}, at::TensorOptions(device).dtype(at::kFloat));
  const auto probe = factory_(weight, groups_[group]);
  if (!probe) return std::nullopt;
  weight.mutable_grad() = at::zeros_like(weight);
  probe->step();
  std::set<std::string> keys;
  for (const auto& [key, values] : read_plugin_state(*probe)) keys.insert(key);
  return keys;
}

void Optimizer::restore(const ShardedParameter& parameter, OptimizerState& state,
                        const NamedTensors& saved) const {
  if (state.plugin) {
    make_plugin(parameter, state);
    if (!saved.empty()) write_plugin_state(*state.plugin, saved);
    return;
  }
  const auto saved_or_zero = [&](std::string_view name) {
    const auto found = std::ranges::find(saved, name, &NamedTensors::value_type::first);
    return found == saved.end() ? at::zeros({}) : found->second;
  };
  state.moments_are_zero = false;
  state.updates = saved_or_zero("step").item<int64_t>();
  for (const auto& [name, moment] : state.moments) {
    const at::Tensor values = saved_or_zero(name);
    if (!values.is_same(moment)) moment.copy_(values);
  }
}

}  // namespace zeroshard
