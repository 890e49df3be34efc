#pragma once

#include <deque>
#include <unordered_map>

#include "engine/gradient_hook.h"
#include "optim/muon.h"

namespace zeroshard {

/// The part of a parameter that a gradient is for.
enum class Extent : uint8_t { kWhole, kOwnExperts };

/// A parameter's gradient on its way from autograd to the optimizer.
struct GradientState {
  at::Tensor& unreduced_of(Extent extent) {
    return extent == Extent::kWhole ? unreduced : unreduced_experts;
  }

  /// This rank's own gradients that have not been reduced yet, added up. It has the full size.
  at::Tensor unreduced;
  /// The same for only this rank's experts, if the parameter is a stack that `has_own_experts`.
  at::Tensor unreduced_experts;
  /// This rank's chunk of the sum over ranks and micro-batches. The buffer may outlive its values.
  LocalVector reduced;
  /// If the gradient is offloaded: terms on the device that add up to the squares of `reduced`.
  at::Tensor squares;
  bool has_reduced = false;  // Whether `reduced` holds values.
  /// Whether the parameter has had a gradient since the last update. Until `reduce_grad_norm` has
  /// run, this covers only this rank's gradients.
  bool used = false;
  /// What the program has multiplied the gradient by, and `reduced` has yet to be. The second is a
  /// factor that the host has not read from the GPU.
  double factor = 1;
  at::Tensor device_factor;
};

/// All that an engine keeps for one parameter. The OwnedModel makes it. GradientSync changes the
/// hooks and `gradient`, and the Updater changes `optimizer`.
struct ParameterState : ModelParameter {
  explicit ParameterState(const ModelParameter& parameter)
      : ModelParameter(parameter), given_dtype(leaves.front().scalar_type()) {
    optimizer.listed = leaves.front();
    optimizer.is_matrix = suits_muon(names, slice().shape);
  }

  bool wants_training() const { return requires_grad() && !is_excluded; }
  /// Whether the parameter's gradients have been wanted at any time under this engine.
  bool is_trained() const { return hook.has_value(); }

  /// The most precise copy of this rank's range: the master weights, or else the shard.
  LocalVector weight() const { return optimizer.weight(*sharded); }
  /// Overwrites the master weights and the shard with `values`, a vector over this rank's range.
  void assign(const at::Tensor& values) const {
    if (optimizer.master.defined()) optimizer.master.copy_from(values);
    sharded->assign(optimizer.master.defined() ? optimizer.master : LocalVector(values));
    bump_version();
  }

  at::ScalarType given_dtype;  // Before the config's precision was applied.
  bool is_excluded = false;    // Whether the optimizer leaves the parameter out.
  bool is_persistent = false;
  std::optional<GradientHook> hook;
  std::optional<GradientHook> dropping_hook;  // For an excluded parameter that requires grad.
  /// For a stack of experts: the tokens that this rank has routed to each since the last step.
  std::vector<int64_t> routed_tokens;
  GradientState gradient;
  OptimizerState optimizer;
};

/// In the model's order. A deque, because other objects keep pointers to the elements.
using ParameterStates = std::deque<ParameterState>;
using ParameterIndex = std::unordered_map<const ShardedParameter*, ParameterState*>;

}  // namespace zeroshard
