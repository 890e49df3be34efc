#pragma once

#include "engine/gradient_values.h"

namespace zeroshard {

/// What one parameter's `grad()` shows between backward passes: a *marker*, a tensor of the true
/// shape that stands for the sharded gradient. This class also finds out what the program has done
/// to `grad()` itself.
class GradientMarker {
 public:
  enum class Change : uint8_t { kNone, kZeroed, kReset, kAssigned };

  /// If `values` is null, the marker's only use is to be zeroed or reset. Code that expects the
  /// gradient there would otherwise find none, and silently skip the parameter. With `values`, the
  /// gradient's memory is freed as soon as the program lets go of the marker.
  GradientMarker(ParameterState& state, Reducer& reducer, GradientValues* values);
  GradientMarker(const GradientMarker&) = delete;
  GradientMarker& operator=(const GradientMarker&) = delete;
  ~GradientMarker() { remove(); }

  bool exists() const { return exists_; }
  /// Whether an operation has read the values since the marker was made.
  bool was_read() const { return was_read_; }
  /// Puts the marker into `grad()`, and makes one if there is none.
  void show();
  /// Makes `grad()` undefined, so that autograd can store a gradient. The marker stays valid.
  void hide();
  /// Makes `grad()` undefined, and any further use of the marker an error.
  void remove();
  /// What has happened since the marker was shown. With no marker, nothing counts as kReset.
  Change take_change();
  /// After kAssigned: the tensor that the program has put into `grad()`.
  at::Tensor assigned() const;

 private:
  class View;
  std::span<const at::Tensor> leaves() const;
  bool is_own(const at::Tensor& gradient) const;

  ParameterState& state_;
  Reducer& reducer_;
  GradientValues* values_;
  bool exists_ = false;
  bool zeroed_ = false;
  bool was_read_ = false;
  std::weak_ptr<View> view_;  // The marker's storage owns it.
  at::Tensor held_;
};

}  // namespace zeroshard
