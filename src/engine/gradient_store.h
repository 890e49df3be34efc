#pragma once

#include "engine/parameter_state.h"

namespace zeroshard {

/// Adds `term` to `sum` in `dtype`. The addition is in place only if no other tensor shares the
/// memory of `sum`. Autograd hands over views, so one parameter's gradient may also be the gradient
/// of another parameter, or a value that backward has yet to read.
void accumulate(at::Tensor& sum, at::ScalarType dtype, const at::Tensor& term);

/// Adds the results of reductions to each parameter's `gradient.reduced`, which is on the device
/// or, if the optimizer is offloaded, on the host.
class GradientStore {
 public:
  explicit GradientStore(const TrainingPlan& plan) : plan_(plan) {}

  /// Returns the parameter's own buffer if a reduction in `dtype` can write straight into it, and
  /// an undefined tensor otherwise.
  at::Tensor claim(ParameterState& state, at::ScalarType dtype);
  /// Adds one reduced chunk. If `piece` is `disposable`, the store may keep it in place of a copy.
  void add(ParameterState& state, const at::Tensor& piece, bool disposable);
  /// Waits for the copies to the host.
  void finish() { finish_downloads(0); }

 private:
  /// A copy from the device to the host that may not have ended.
  struct Download {
    Fence fence;
    at::Tensor source;
    at::Tensor staging;  // Undefined if the copy goes straight into `gradient->reduced`.
    GradientState* gradient;
  };

  bool offloaded() const { return plan_.optimizer_tier == Tier::kHost; }
  void allocate_if_missing(ParameterState& state, at::ScalarType dtype) const;
  void download(ParameterState& state, const at::Tensor& piece);
  /// Waits for the oldest downloads until only `left` remain.
  void finish_downloads(size_t left);

  const TrainingPlan& plan_;
  std::deque<Download> downloads_;
};

}  // namespace zeroshard
