#include "optim/updater.h"

#include <ATen/ATen.h>

#include "base/fail.h"
#include "kernels/pinned.h"
#include "optim/muon.h"
#include "optim/plugin_step.h"
#include "parameter/encoded_vector.h"

namespace zeroshard {
namespace {

using RuleKind = OptimizerSettings::Kind;
constexpr const char* kMomentum = "momentum_buffer";

void copy_unrounded(const ShardedParameter& parameter, const LocalVector& master) {
  master.for_each_piece(Direction::kWrite, [&](const at::Tensor& piece, Range part) {
    piece.copy_(parameter.unrounded().read(parameter.shard(), part));
  });
}

}  // namespace

void Updater::set_groups(std::vector<GroupSettings> groups) {
  for (const GroupSettings& group : groups) {
    if (!group.plugin || !plan_.disk.optimizer_folder) continue;
    fail(plan_.origin, R"( offloads the optimizer to "nvme", but )", group.plugin->traits.name,
         R"( keeps its state in memory. Use Adam, AdamW, SGD or Muon, or offload to "cpu".)");
  }
  groups_ = std::move(groups);
}

RuleKind Updater::kind_of(const OptimizerState& state) const {
  const OptimizerSettings& rule = groups_[state.group].rule;
  const bool is_left_to_adam =
      rule.kind == RuleKind::kMuon && !rule.muon.takes_all && !state.is_matrix;
  return is_left_to_adam ? RuleKind::kAdam : rule.kind;
}

std::vector<std::string> Updater::moment_names(const OptimizerState& state) const {
  const GroupSettings& group = groups_[state.group];
  if (group.plugin) return {};
  if (kind_of(state) == RuleKind::kAdam) return {"exp_avg", "exp_avg_sq"};
  if (kind_of(state) == RuleKind::kMuon || group.rule.momentum != 0) return {kMomentum};
  return {};
}

bool Updater::encodes_moments(const ShardedParameter& parameter,
                              const OptimizerState& state) const {
  return groups_[state.group].rule.has_8bit_moments &&
         element_count(parameter.layout().slice().shape) >= kSmallestWith8bitMoments;
}

int64_t Updater::bytes_for(const ShardedParameter& parameter, const OptimizerState& state) const {
  const int64_t count = parameter.range().size();
  const int64_t wide =
      count * static_cast<int64_t>(at::elementSize(plan_.master_dtype(parameter.dtype())));
  const int64_t moment =
      encodes_moments(parameter, state) ? ceil_div(count, kMomentBlock) * kMomentUnitBytes : wide;
  return (plan_.needs_master(parameter.dtype(), parameter.spec().tier()) ? wide : 0) +
         moment * std::ssize(moment_names(state));
}

void Updater::add_frozen_master(const ShardedParameter& parameter, OptimizerState& state) const {
  const int64_t count = parameter.range().size();
  state.master = swap_ ? swap_->allocate(count, at::kFloat, parameter.device())
                       : allocate(count, at::kFloat, at::kCPU);
  copy_unrounded(parameter, state.master);
}

void Updater::add_master(const ShardedParameter& parameter, OptimizerState& state) const {
  const int64_t count = parameter.range().size();
  const at::ScalarType dtype = plan_.master_dtype(parameter.dtype());
  const at::Device place = plan_.offloads_optimizer() ? at::kCPU : parameter.device();
  // Pin only a master that is uploaded as it is. A master in another dtype is uploaded through a
  // rounded copy.
  const bool is_wider = dtype != parameter.dtype();
  const LocalVector frozen = state.master;
  state.master = swap_      ? swap_->allocate(count, dtype, parameter.device())
                 : is_wider ? allocate(count, dtype, place)
                            : allocate_lasting_pinned(count, dtype, parameter.device());
  if (frozen.defined()) {
    state.master.copy_from(frozen);
  } else if (is_wider && parameter.unrounded().exist()) {
    copy_unrounded(parameter, state.master);
  } else {
    state.master.copy_from(parameter.shard());
  }
}

void Updater::add_moment(const ShardedParameter& parameter, OptimizerState& state,
                         const std::string& name) const {
  const int64_t count = parameter.range().size();
  const at::Device place = plan_.offloads_optimizer() ? at::kCPU : parameter.device();
  const auto zeros = [&](int64_t numel, at::ScalarType type) {
    return swap_ ? swap_->allocate(numel, type, parameter.device())
                 : LocalVector(allocate(numel, type, place).zero_());
  };
  if (!encodes_moments(parameter, state)) {
    state.moments.emplace_back(name, zeros(count, plan_.master_dtype(parameter.dtype())));
    return;
  }
  const Encoding encoding{
      state.moments.empty() ? Encoding::Kind::kFirstMoment : Encoding::Kind::kSecondMoment,
      kMomentBlock};
  state.encoded.push_back(zeros(encoding.bytes_for(count), at::kByte));
  state.moments.emplace_back(name, decoded_view(encoding, state.encoded.back(), count));
}

void Updater::prepare(const ShardedParameter& parameter, OptimizerState& state) {
  state.kind = kind_of(state);
  state.plugin = groups_[state.group].plugin;
  const Shape shape = parameter.layout().slice().shape;
  if (!state.plugin && state.kind == RuleKind::kMuon && shape.size() < 2)
    fail(parameter.label(), " is no matrix, so Muon cannot train it. Give it to AdamW.");
  if (plan_.needs_master(parameter.dtype(), parameter.spec().tier())) add_master(parameter, state);
  state.moments.clear();
  state.encoded.clear();
  for (const std::string& name : moment_names(state)) add_moment(parameter, state, name);
  if (state.plugin && state.plugin->traits.reach == Plugin::Reach::kModel) state.owner = 0;
  if (state.plugin && state.plugin->traits.reach == Plugin::Reach::kTensor) {
    owned_elements_.resize(parameter.groups().all.size());
    const auto least = std::ranges::min_element(owned_elements_);
    *least += element_count(shape);
    state.owner = static_cast<int>(least - owned_elements_.begin());
  }
  state.prepared = true;
}

UpdateRule Updater::rule_for(const ParameterUpdate& update, bool starts_momentum) const {
  const OptimizerState& state = *update.state;
  const OptimizerSettings& optimizer = groups_[state.group].rule;
  const double decay = groups_[state.group].weight_decay;
  const double rate =
      optimizer.kind == RuleKind::kMuon ? update.rate * optimizer.muon.adam_factor : update.rate;
  UpdateRule rule{.gradient_scale = update.scale,
                  .coupled_decay = optimizer.decoupled_decay ? 0 : decay,
                  .shrink = optimizer.decoupled_decay ? 1 - rate * decay : 1,
                  .step_size = rate};
  if (state.kind == RuleKind::kSgd) {
    rule.kind = optimizer.momentum == 0 ? UpdateRule::Kind::kSgd : UpdateRule::Kind::kSgdMomentum;
    rule.keep_first = optimizer.momentum;
    rule.take_first = starts_momentum ? 1 : 1 - optimizer.dampening;
    rule.nesterov = optimizer.nesterov;
    return rule;
  }
  if (!state.encoded.empty()) rule.kind = UpdateRule::Kind::kAdam8bit;
  const auto [beta1, beta2] = optimizer.betas;
  rule.keep_first = beta1;
  rule.take_first = 1 - beta1;
  rule.keep_second = beta2;
  rule.take_second = 1 - beta2;
  rule.epsilon = optimizer.epsilon;
  if (optimizer.bias_correction) {
    const double first_correction = 1 - std::pow(beta1, state.updates);
    rule.step_size /= first_correction;
    rule.full_step = static_cast<float>(first_correction);
    rule.second_correction = 1 / std::sqrt(1 - std::pow(beta2, state.updates));
  }
  return rule;
}

void Updater::step(std::span<const ParameterUpdate> updates) {
  for (const ParameterUpdate& update : updates) {
    const OptimizerState& state = *update.state;
    if (state.plugin == groups_[state.group].plugin && state.kind == kind_of(state)) continue;
    fail(update.parameter->label(),
         " now has another kind of optimizer than the one whose state it has, as after a change of "
         "amsgrad or maximize. Make a new Optimizer.");
  }
  std::vector<ParameterUpdate> matrices;
  // The plug-ins are in the order of their parameters, which is the same on all ranks.
  std::vector<std::vector<ParameterUpdate>> by_plugin;
  for (const ParameterUpdate& update : updates) {
    OptimizerState& state = *update.state;
    ++state.updates;
    state.moments_are_zero = false;
    if (state.plugin) {
      auto found = std::ranges::find(by_plugin, state.plugin,
                                     [](const auto& each) { return each.front().state->plugin; });
      (found != by_plugin.end() ? *found : by_plugin.emplace_back()).push_back(update);
    } else if (state.kind == RuleKind::kMuon) {
      matrices.push_back(update);
    } else {
      // A schedule may raise SGD's momentum from 0.
      const bool lacks_momentum = state.moments.empty() && groups_[state.group].rule.momentum != 0;
      if (lacks_momentum) add_moment(*update.parameter, state, kMomentum);
      writer_.update(*update.parameter, state, update.own_gradient(),
                     rule_for(update, state.updates == 1 || lacks_momentum));
    }
  }
  muon_step(matrices, groups_, writer_);
  for (const std::vector<ParameterUpdate>& own : by_plugin) plugin_step(own, groups_, writer_);
  writer_.finish();
}

void Updater::restore(const ShardedParameter& parameter, OptimizerState& state,
                      const NamedVectors& saved) const {
  if (state.plugin) {
    state.loaded.emplace();
    for (const auto& [name, values] : saved) state.loaded->emplace_back(name, values.tensor());
    return;
  }
  const auto find = [&](std::string_view name) {
    return std::ranges::find(saved, name, &NamedVectors::value_type::first);
  };
  if (state.moments.empty() && find(kMomentum) != saved.end())
    add_moment(parameter, state, kMomentum);
  state.moments_are_zero = false;
  // PyTorch's SGD counts no steps, and has a momentum only after its first.
  state.updates = find("step") != saved.end() ? find("step")->second.tensor().item<int64_t>()
                                              : static_cast<int64_t>(!saved.empty());
  for (const auto& [name, moment] : state.moments)
    find(name) == saved.end() ? moment.zero() : moment.copy_from(find(name)->second);
}

}  // namespace zeroshard
