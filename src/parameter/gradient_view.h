#pragma once

#include <functional>

#include <ATen/core/Tensor.h>

namespace zeroshard {

/// What the tensor in a parameter's `grad()` stands for: a gradient that an engine holds in shards.
/// The fallback turns each operation on that tensor into these calls. All but `zero` and `scale`
/// may be collective.
class GradientView {
 public:
  virtual ~GradientView() = default;

  virtual void zero() = 0;
  /// Throws unless the operator `op` may use the calls below.
  virtual void require_values(const std::string& op) const = 0;
  /// `order` is above 0. The norms of all the model's gradients share one small collective.
  virtual at::Tensor norm(double order, std::optional<at::ScalarType> dtype) = 0;
  /// `factor` has one element.
  virtual void scale(const at::Tensor& factor) = 0;
  /// Lets `change` overwrite a vector of this rank's elements.
  virtual void change_elements(const std::function<void(const at::Tensor&)>& change) = 0;
  /// Returns a vector of all the elements, in the parameter's dtype.
  virtual at::Tensor gather() = 0;
  /// The inverse.
  virtual void assign(const at::Tensor& all) = 0;
};

}  // namespace zeroshard
