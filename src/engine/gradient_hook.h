#pragma once

#include <functional>

#include "model/model_parameter.h"

namespace zeroshard {

/// Takes each gradient of one parameter away from autograd, for as long as the hook lives. A hook
/// that the parameter had before still runs first.
class GradientHook {
 public:
  /// Autograd calls `receive` when it has computed the gradient of one of the parameter's leaves.
  /// The gradient is undefined if a marker was showing.
  GradientHook(const ModelParameter& parameter, const std::function<void(at::Tensor)>& receive);
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;
  ~GradientHook();

  /// A tensor has room for one hook of this kind, so a hook that the program registers later
  /// replaces this one. This call puts this one back, and lets the program's hook run first.
  void reinstall() const;

 private:
  std::vector<at::Tensor> leaves_;
  std::function<void(at::Tensor)> receive_;
};

}  // namespace zeroshard
