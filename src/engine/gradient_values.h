#pragma once

#include <map>

#include "engine/grad_norm.h"
#include "engine/reducer.h"
#include "optim/loss_scale.h"

namespace zeroshard {

/// Reads and changes the reduced gradients as what they stand for: the mean over the ranks, of the
/// unscaled loss. A multiplication is only noted, and becomes part of the update's own pass.
///
/// The norms of all gradients are summed in one collective, with all else that a step must agree
/// on. So clipping before a step costs no further collective, and no wait for the GPU.
class GradientValues {
 public:
  /// `flush` reduces the gradients that have only been added up on this rank. `save_failed` gives
  /// this rank's vote.
  GradientValues(ParameterStates& parameters, Reducer& reducer, ProcessGroups& groups,
                 const LossScale& loss_scale, std::function<void()> flush,
                 std::function<bool()> save_failed);

  /// What a reduced gradient must be multiplied by, apart from its own factors.
  double unit() const { return reducer_.divisor() / (loss_scale_.value * groups_.data.size()); }

  // The first of the next three calls after a backward pass or a step is collective, because
  // another rank may still be in backward.

  /// A copy of this rank's range, on the device, in fp32 at least.
  at::Tensor own(const ParameterState& state);
  void change(ParameterState& state, const std::function<void(const at::Tensor&)>& change);
  /// `factor` has one element.
  void scale(ParameterState& state, const at::Tensor& factor);
  /// Collective, unless a norm of this order has been taken since the gradients last changed.
  at::Tensor norm(const ParameterState& state, double order, at::ScalarType dtype);

  /// Collective. Waits for the ranks that are still in backward, as the first use of a gradient
  /// does anyway. A rank that has run no backward pass has gradients only after that. `with_norms`
  /// also adds up the L2 norms.
  void wait_for_all(bool with_norms);
  /// Call this when any rank may add to the gradients again.
  void expect_changes();

  /// Applies the noted factors, so that more can be added to the gradients.
  void apply_factors();
  /// Call this when a gradient changes in another way than through this object.
  void forget_norms();
  /// Notes that a parameter's gradient has been dropped, which all ranks must do alike.
  void note_dropped(size_t parameter);
  void forget_overflow() { overflow_.reset(); }

  /// Collective, unless a norm has been taken. The norm is that of the parameters that are not
  /// excluded. Marks each parameter as used if any rank has used it, and reads the factors.
  StepTotals totals();

 private:
  void settle();
  at::Tensor reduced_times(const ParameterState& state, double factor);
  bool counts_here(const ParameterState& state) const;
  const Group::CheckedSum& sum();
  at::Tensor own_squares() const;
  at::Tensor all_norms(double order);

  ParameterStates& parameters_;
  Reducer& reducer_;
  ProcessGroups& groups_;
  const LossScale& loss_scale_;
  std::function<void()> flush_;
  std::function<bool()> save_failed_;
  std::unordered_map<const ParameterState*, int64_t> places_;

  bool is_settled_ = false;  // Whether all ranks are known to have ended their backward passes.
  std::optional<Group::CheckedSum> sum_;
  /// By order: the norms of the reduced gradients times `unit`, without their factors.
  std::map<double, at::Tensor> norms_;
  /// Those norms one by one, by order and dtype. Each is handed out once, since it may be changed.
  std::map<std::pair<double, at::ScalarType>, std::vector<at::Tensor>> unused_norms_;
  /// NaN if a scaled gradient was not finite when the program read it, and perhaps clamped it.
  at::Tensor overflow_;
  uint64_t drops_ = 0;
  /// The latest factor on a GPU, its version then, and the copy that the gradients share.
  std::tuple<at::Tensor, int64_t, at::Tensor> latest_factor_;
};

}  // namespace zeroshard
