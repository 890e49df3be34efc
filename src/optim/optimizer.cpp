#include "optim/optimizer.h"

#include <ATen/ATen.h>

#include "base/fail.h"
#include "kernels/mix.h"
#include "kernels/pinned.h"
#include "optim/elementwise_check.h"
#include "optim/plugin_state.h"
#include "parameter/encoded_vector.h"

namespace zeroshard {

NamedVectors OptimizerState::by_name() const {
  if (plugin) {
    const NamedTensors state = read_plugin_state(*plugin);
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

Optimizer::Optimizer(const TrainingPlan& plan, std::vector<Group> groups, PluginFactory factory)
    : plan_(plan), groups_(std::move(groups)), factory_(std::move(factory)) {
  if (!plan.disk.optimizer_folder) return;
  if (factory_) {
    fail(plan.origin,
         " offloads the optimizer to \"nvme\", but an optimizer of your own keeps its state in "
         "memory. Use the config's optimizer, or offload to \"cpu\".");
  }
  swap_ = SwapFile::in(*plan.disk.optimizer_folder, plan.disk.window_bytes);
}

void Optimizer::check_plugin(at::Device device) const {
  if (!factory_) return;
  for (const Group& group : groups_) {
    require_elementwise([&](const at::Tensor& weight) { return factory_(weight, group); },
                        plan_.offloads_optimizer() ? at::kCPU : device);
  }
}

std::string Optimizer::kind() const {
  if (factory_) return "plug-in";
  return plan_.optimizer.kind == OptimizerSettings::Kind::kAdam ? "Adam" : "SGD";
}

void Optimizer::make_plugin(const ShardedParameter& parameter, OptimizerState& state) const {
  state.plugin = factory_(state.weight(parameter).tensor(), groups_[state.group]);
}

std::vector<std::string> Optimizer::moment_names() const {
  if (factory_) return {};
  if (plan_.optimizer.kind == OptimizerSettings::Kind::kAdam) return {"exp_avg", "exp_avg_sq"};
  if (plan_.optimizer.momentum != 0) return {"momentum_buffer"};
  return {};
}

bool Optimizer::encodes_moments(const ShardedParameter& parameter) const {
  return plan_.optimizer.has_8bit_moments &&
         element_count(parameter.layout().slice().shape) >= kSmallestWith8bitMoments;
}

int64_t Optimizer::bytes_for(const ShardedParameter& parameter) const {
  const int64_t count = parameter.range().size();
  const int64_t wide =
      count * static_cast<int64_t>(at::elementSize(plan_.master_dtype(parameter.dtype())));
  const int64_t moment =
      encodes_moments(parameter) ? ceil_div(count, kMomentBlock) * kMomentUnitBytes : wide;
  return (plan_.needs_master(parameter.dtype(), parameter.spec().tier()) ? wide : 0) +
         moment * std::ssize(moment_names());
}

void Optimizer::add_frozen_master(const ShardedParameter& parameter, OptimizerState& state) const {
  const int64_t count = parameter.range().size();
  state.master = swap_ ? swap_->allocate(count, at::kFloat, parameter.device())
                       : allocate(count, at::kFloat, at::kCPU);
  state.master.for_each_piece(Direction::kWrite, [&](const at::Tensor& piece, Range part) {
    piece.copy_(parameter.unrounded().read(parameter.shard(), part));
  });
}

void Optimizer::prepare(const ShardedParameter& parameter, OptimizerState& state) const {
  const int64_t count = parameter.range().size();
  const at::ScalarType dtype = plan_.master_dtype(parameter.dtype());
  const at::Device place = plan_.offloads_optimizer() ? at::kCPU : parameter.device();
  if (plan_.needs_master(parameter.dtype(), parameter.spec().tier())) {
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
      state.master.for_each_piece(Direction::kWrite, [&](const at::Tensor& piece, Range part) {
        piece.copy_(parameter.unrounded().read(parameter.shard(), part));
      });
    } else {
      state.master.copy_from(parameter.shard());
    }
  }
  if (factory_) make_plugin(parameter, state);

  const auto zeros = [&](int64_t numel, at::ScalarType type) {
    return swap_ ? swap_->allocate(numel, type, parameter.device())
                 : LocalVector(allocate(numel, type, place).zero_());
  };
  state.moments.clear();
  state.encoded.clear();
  for (const std::string& name : moment_names()) {
    if (!encodes_moments(parameter)) {
      state.moments.emplace_back(name, zeros(count, dtype));
      continue;
    }
    const Encoding encoding{
        state.moments.empty() ? Encoding::Kind::kFirstMoment : Encoding::Kind::kSecondMoment,
        kMomentBlock};
    state.encoded.push_back(zeros(encoding.bytes_for(count), at::kByte));
    state.moments.emplace_back(name, decoded_view(encoding, state.encoded.back(), count));
  }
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
  if (!state.encoded.empty()) rule.kind = UpdateRule::Kind::kAdam8bit;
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
                       const LocalVector& gradient, double rate, double scale) {
  ++state.updates;
  state.moments_are_zero = false;
  const auto moment = [&](size_t index) -> PieceStream::Operand {
    if (!state.encoded.empty())
      return {state.encoded[index], Direction::kReadWrite, kMomentUnitBytes, kMomentBlock};
    return {index < state.moments.size() ? state.moments[index].second : LocalVector(),
            Direction::kReadWrite};
  };
  const int64_t count = parameter.range().size();
  // Rounded weights are uploaded from temporary pinned memory, which LibTorch never gives back. So
  // a large parameter goes in pieces. A plug-in can only update its whole vector.
  constexpr int64_t kMostUploaded = int64_t{1} << 22;
  const bool uploads = plan_.offloads_optimizer() && !parameter.device().is_cpu() &&
                       parameter.spec().tier() == Tier::kDevice && !state.plugin;
  stream_.add(
      {{state.weight(parameter), Direction::kReadWrite},
       {gradient[{0, count}], Direction::kRead},
       moment(0),
       moment(1),
       {state.master.defined() ? parameter.shard() : LocalVector(), Direction::kWrite}},
      count,
      [this, &parameter, &state, rate, common = rule(state, rate, scale)](
          PieceStream::Pieces pieces, Range part) {
        Update tensors{common, pieces[0], pieces[1], pieces[2], pieces[3]};
        // The noise depends on the element's index in the whole tensor, and not on the
        // cuts.
        tensors.rule.noise = mix_bits(static_cast<uint32_t>(state.updates)) +
                             static_cast<uint32_t>(parameter.range().begin + part.begin);
        update_piece(parameter, state, std::move(tensors), pieces[4], rate);
      },
      uploads ? kMostUploaded : INT64_MAX);
}

void Optimizer::update_piece(const ShardedParameter& parameter, const OptimizerState& state,
                             Update tensors, const at::Tensor& shard, double rate) {
  const bool uploads = shard.defined() && shard.device() != tensors.weight.device();
  if (shard.defined() && tensors.weight.scalar_type() != shard.scalar_type()) {
    // LibTorch reuses pinned memory once the copy from it is over, so few of these exist at a time.
    tensors.rounded =
        uploads ? allocate_pinned(shard.numel(), shard.scalar_type(), parameter.device()) : shard;
  }
  if (state.plugin) {
    auto& group = state.plugin->param_groups().front();
    group.options().set_lr(rate);
    group.params().front().mutable_grad() =
        tensors.gradient.to(tensors.weight.scalar_type()) * tensors.rule.gradient_scale;
    state.plugin->step();
    group.params().front().mutable_grad().reset();
    if (tensors.rounded.defined()) tensors.rounded.copy_(tensors.weight);
  } else {
    tensors.weight.is_cpu() ? fused_update({&tensors, 1}) : queued_.push_back(tensors);
  }
  const at::Tensor& result = tensors.rounded.defined() ? tensors.rounded : tensors.weight;
  if (uploads) {
    // The copy runs while the CPU updates the next piece.
    const SideStream& stream = parameter.groups().uploads;
    uploads_[&stream] = stream.run([&] { shard.copy_(result, /*non_blocking=*/true); });
  } else if (shard.defined() && !result.is_same(shard)) {
    shard.copy_(result);
  }
}

void Optimizer::finish_updates() {
  stream_.finish();
  fused_update(std::exchange(queued_, {}));
  for (const auto& [stream, latest] : std::exchange(uploads_, {})) latest.block_stream();
}

std::optional<std::set<std::string>> Optimizer::plugin_keys(size_t group, at::Device device) const {
  if (!factory_) return std::nullopt;
  const at::Tensor weight = at::zeros({1}, at::TensorOptions(device).dtype(at::kFloat));
  const auto probe = factory_(weight, groups_[group]);
  weight.mutable_grad() = at::zeros_like(weight);
  probe->step();
  std::set<std::string> keys;
  for (const auto& [key, values] : read_plugin_state(*probe)) keys.insert(key);
  return keys;
}

void Optimizer::restore(const ShardedParameter& parameter, OptimizerState& state,
                        const NamedVectors& saved) const {
  if (state.plugin) {
    make_plugin(parameter, state);
    NamedTensors tensors;
    for (const auto& [name, values] : saved) tensors.emplace_back(name, values.tensor());
    if (!tensors.empty()) write_plugin_state(*state.plugin, tensors);
    return;
  }
  const auto find = [&](std::string_view name) {
    return std::ranges::find(saved, name, &NamedVectors::value_type::first);
  };
  state.moments_are_zero = false;
  state.updates = find("step") == saved.end() ? 0 : find("step")->second.tensor().item<int64_t>();
  for (const auto& [name, moment] : state.moments)
    find(name) == saved.end() ? moment.zero() : moment.copy_from(find(name)->second);
}

}  // namespace zeroshard
