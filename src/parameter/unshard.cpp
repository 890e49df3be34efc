#include "parameter/unshard.h"

#include <mutex>
#include <unordered_set>

#include <c10/core/AutogradState.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include "comm/schedule.h"
#include "parameter/held_weights.h"
#include "parameter/materialize.h"
#include "parameter/owner.h"

namespace zeroshard {
namespace {

Stopwatch* stopwatch_of(Parameters parameters) {
  const auto owned = std::ranges::find_if(parameters, &ShardedParameter::owner);
  return owned != parameters.end() ? &(*owned)->owner()->stopwatch() : nullptr;
}

/// Whether this thread computes results that no update will follow. Grad mode is also off in
/// backward, and in an autograd Function's forward, where forward-mode gradients are off too.
bool is_evaluating() {
  if (at::GradMode::is_enabled() || torch::autograd::get_current_graph_task_id() >= 0) return false;
  return c10::InferenceMode::is_enabled() || c10::AutogradState::get_tls_state().get_fw_grad_mode();
}

/// Gets one of an operation's `operands` whole, for this rank. The caller holds the Schedule's
/// mutex.
void fetch(ShardedParameter& parameter, Parameters operands) {
  HeldWeights& held = HeldWeights::get();
  Group& ranks = parameter.groups().shard;
  // A failed job may have left a buffer half gathered.
  if (!parameter.is_open()) ranks.throw_if_failed();
  if (!parameter.is_open() && !held.has(parameter)) {
    held.begin_operation(operands);
    const bool update_follows = parameter.owner() != nullptr && parameter.owner()->update_follows();
    Task& gather = parameter.gather_task();
    ranks.size() > 1 ? gather.request(update_follows) : gather.run_alone(update_follows);
  }
  parameter.wait_for_unshard();
  // NCCL ends an aborted gather without an error. In training the step finds that out, but the
  // results of an evaluation go straight to the user.
  if (is_evaluating()) ranks.settle("check the gathered weights");
}

}  // namespace

at::Tensor gather_codes(const ParameterPtr& parameter) {
  const std::scoped_lock lock(Schedule::get().mutex());
  const Parameters operands(&parameter, 1);
  const Stopwatch::Section timed(stopwatch_of(operands), &Stopwatch::gathering);
  fetch(*parameter, operands);
  return parameter->padded_unsharded();
}

void start_unshard(Parameters parameters, Buffers buffers) {
  std::vector<ParameterPtr> missing;
  std::unordered_set<const ShardedParameter*> seen;
  for (const ParameterPtr& parameter : parameters) {
    if (!parameter->is_unsharded_everywhere() && seen.insert(parameter.get()).second)
      missing.push_back(parameter);
  }
  if (!missing.empty()) AllGather::start(missing, buffers);
}

void refresh_unsharded(Parameters parameters) {
  if (parameters.empty()) return;
  const Together together(parameters.front()->groups().all, "gather " + label_of(parameters));
  AllGather::start(parameters, Buffers::kRecycled);
  for (const ParameterPtr& parameter : parameters) parameter->wait_for_unshard();
}

void end_unshard(ShardedParameter& parameter) {
  if (parameter.guards().any() || parameter.residency() == ShardedParameter::Residency::kPersistent)
    return;
  if (parameter.owner() != nullptr && parameter.owner()->expects(parameter)) return;
  parameter.end_unshard_everywhere();
  HeldWeights::get().reshard_if_unheld(parameter);
}

void run_gather_task(ShardedParameter& parameter, const TaskContext& context) {
  if (parameter.guards().any() || parameter.residency() == ShardedParameter::Residency::kPersistent)
    return;
  const std::array list{ParameterPtr(parameter)};
  materialize(list);
  const auto end = c10::make_scope_exit([&] { end_unshard(parameter); });
  if (ParameterOwner* owner = parameter.owner()) {
    owner->start_unshard(parameter, context);
  } else {
    start_unshard(list, Buffers::kRecycled);
  }
  parameter.launch_gather();
  if (!context.is_wanted) return;
  parameter.wait_for_unshard();
  HeldWeights::get().add(parameter);
}

void UnshardGuard::hold(const ParameterPtr& parameter) {
  parameter->wait_for_unshard();
  parameter->open();
  parameters_.push_back(parameter);
}

UnshardGuard UnshardGuard::for_operation(Parameters parameters) {
  const std::scoped_lock lock(Schedule::get().mutex());
  const Stopwatch::Section timed(stopwatch_of(parameters), &Stopwatch::gathering);
  UnshardGuard guard;
  for (const ParameterPtr& parameter : parameters) {
    fetch(*parameter, parameters);
    guard.hold(parameter);
  }
  return guard;
}

UnshardGuard UnshardGuard::for_region(Parameters parameters, Buffers buffers) {
  UnshardGuard guard;
  if (parameters.empty()) return guard;
  const Together together(parameters.front()->groups().all, "gather " + label_of(parameters));
  const std::scoped_lock lock(Schedule::get().mutex());
  HeldWeights::get().release_latest();
  materialize(parameters);
  start_unshard(parameters, buffers);
  guard.is_collective_ = true;
  for (const ParameterPtr& parameter : parameters) {
    parameter->launch_gather();
    guard.hold(parameter);
  }
  return guard;
}

UnshardGuard::~UnshardGuard() {
  const std::scoped_lock lock(Schedule::get().mutex());
  for (const ParameterPtr& parameter : parameters_) {
    parameter->close();
    is_collective_ ? end_unshard(*parameter) : HeldWeights::get().reshard_if_unheld(*parameter);
  }
}

void make_persistent(Parameters parameters) {
  agree_on_recipes(parameters);
  std::vector<ParameterPtr> with_shards;
  for (const ParameterPtr& parameter : parameters) {
    if (parameter->residency() == ShardedParameter::Residency::kUnmaterialized) {
      parameter->persist();
    } else {
      with_shards.push_back(parameter);
    }
  }
  const UnshardGuard gathered = UnshardGuard::for_region(with_shards, Buffers::kOneOff);
  for (const ParameterPtr& parameter : with_shards) parameter->persist();
}

}  // namespace zeroshard
