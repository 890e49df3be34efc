#pragma once

#include <functional>

#include "model/model_parameter.h"

namespace zeroshard {

/// Takes each gradient of one parameter away from autograd, for as long as the hook lives. A hook
/// that the parameter had before still runs first.
class GradientHook {
 public:
  /// What the program has done to the parameter's `grad()`, as through `zero_grad`.
  enum class Change : uint8_t { kNone, kZeroed, kReset };

  /// Autograd calls `receive` when it has computed the gradient of one of the parameter's leaves.
  /// The gradient is undefined if the marker was showing.
  GradientHook(const ModelParameter& parameter, const std::function<void(at::Tensor)>& receive);
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;
  ~GradientHook();

  /// A tensor has room for one hook of this kind, so a hook that the program registers later
  /// replaces this one. This call puts this one back, and lets the program's hook run first.
  void reinstall() const;
  /// Makes `grad()` return a tensor whose use is an error. Code that expects the gradient there,
  /// such as a torch::optim optimizer, would otherwise find none and silently skip the parameter.
  void show_marker() const;
  /// Makes `grad()` undefined again, so that autograd can store a gradient.
  void hide_marker() const;
  /// Returns what has happened to the marker since it was shown. Throws if `grad()` has been given
  /// another tensor.
  Change take_change() const;

 private:
  std::vector<at::Tensor> leaves_;
  std::function<void(at::Tensor)> receive_;
  at::Tensor marker_;
};

}  // namespace zeroshard
