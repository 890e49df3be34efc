#include "parameter/unshard.h"

#include <mutex>
#include <unordered_set>

#include <c10/core/AutogradState.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/graph_task.h>

#include "parameter/materialize.h"
#include "parameter/owner.h"

namespace zeroshard {
namespace {

// Several threads may run a model whose parameters a guard holds, and each opens and closes them.
std::recursive_mutex& residency_mutex() {
  static auto* const kMutex = new std::recursive_mutex;
  return *kMutex;
}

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

}  // namespace

void start_unshard(Parameters parameters, Buffers buffers) {
  std::vector<ParameterPtr> missing;
  std::unordered_set<const ShardedParameter*> seen;
  for (const ParameterPtr& parameter : parameters) {
    if (!parameter->padded_unsharded().defined() && seen.insert(parameter.get()).second)
      missing.push_back(parameter);
  }
  if (!missing.empty()) AllGather::start(missing, buffers);
}

void refresh_unsharded(Parameters parameters) {
  AllGather::start(parameters, Buffers::kRecycled);
  for (const ParameterPtr& parameter : parameters) parameter->wait_for_unshard();
}

void UnshardGuard::hold(const ParameterPtr& parameter) {
  parameter->wait_for_unshard();
  parameter->open();
  parameters_.push_back(parameter);
}

UnshardGuard UnshardGuard::for_operation(Parameters parameters) {
  const std::scoped_lock lock(residency_mutex());
  materialize(parameters);
  const Stopwatch::Section timed(stopwatch_of(parameters), &Stopwatch::gathering);
  UnshardGuard guard;
  std::vector<ParameterPtr> unowned;
  c10::SmallVector<Group*, 4> gathering;
  for (const ParameterPtr& parameter : parameters) {
    if (parameter->is_open()) continue;
    if (parameter->owner() == nullptr) unowned.push_back(parameter);
    // A failed job may have left a buffer half gathered.
    gathering.emplace_back(&parameter->groups().shard)->throw_if_failed();
  }
  start_unshard(unowned, Buffers::kRecycled);
  for (const ParameterPtr& parameter : parameters) {
    ParameterOwner* owner = parameter->owner();
    if (owner != nullptr && !parameter->is_open()) owner->start_unshard(*parameter);
    guard.hold(parameter);
  }
  // NCCL ends mismatched and aborted gathers without an error. In training the step finds that out,
  // but the results of an evaluation go straight to the user.
  if (is_evaluating()) {
    for (Group* group : gathering) {
      if (!group->is_confirmed()) group->confirm("check the gathered weights");
    }
    for (const ParameterPtr& parameter : parameters)
      parameter->groups().shard.settle("check the gathered weights");
  }
  return guard;
}

UnshardGuard UnshardGuard::for_region(Parameters parameters, Buffers buffers) {
  const std::scoped_lock lock(residency_mutex());
  materialize(parameters);
  start_unshard(parameters, buffers);
  UnshardGuard guard;
  for (const ParameterPtr& parameter : parameters) guard.hold(parameter);
  return guard;
}

UnshardGuard::~UnshardGuard() {
  const std::scoped_lock lock(residency_mutex());
  for (const ParameterPtr& parameter : parameters_) {
    parameter->close();
    const ParameterOwner* owner = parameter->owner();
    if (owner == nullptr || !owner->expects(*parameter)) parameter->reshard();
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
