#pragma once

// The CPU and CUDA share this code, which applies the optimizer to one element: it unscales and
// clips the gradient, updates the weight, and rounds the weight to the compute dtype.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include <c10/core/ScalarType.h>

#include "kernels/inline.h"

namespace zeroshard {

/// The coefficients of one optimizer step. `update_element` shows how each one is used.
struct UpdateRule {
  enum class Kind : uint8_t { kAdam, kSgd, kSgdMomentum };

  Kind kind = Kind::kAdam;
  double gradient_scale = 1;  // Undoes the loss scale, averages over ranks and clips.
  double coupled_decay = 0;   // L2 decay: this times the weight is added to the gradient.
  double shrink = 1;          // Decoupled decay: multiplies the weight.
  double step_size = 0;
  // The moments are updated as first = keep_first * first + take_first * gradient, and second =
  // keep_second * second + take_second * gradient^2.
  double keep_first = 0;
  double take_first = 1;
  double keep_second = 0;
  double take_second = 1;
  double second_correction = 1;  // Multiplies the root of the second moment.
  double epsilon = 0;
  bool nesterov = false;
};

/// Raw pointers to the vectors of one parameter. The moments have the dtype of `weight`.
struct UpdateBuffers {
  int64_t count = 0;
  c10::ScalarType weight_dtype{}, gradient_dtype{}, rounded_dtype{};
  void* weight = nullptr;
  const void* gradient = nullptr;
  void* first = nullptr;
  void* second = nullptr;
  void* rounded = nullptr;  // Receives the new weight in the compute dtype. May be null.
};

template <UpdateRule::Kind kKind, typename Weight, typename Gradient, typename Rounded>
ZEROSHARD_INLINE void update_element(const UpdateRule& rule, const UpdateBuffers& data, int64_t i) {
  using Real = std::conditional_t<std::is_same_v<Weight, double>, double, float>;
  Weight& stored = static_cast<Weight*>(data.weight)[i];
  Real weight = stored;
  // Load the second moment before storing anything. The buffers might alias, so the compiler cannot
  // move this load ahead of a store, and a GPU thread could not overlap it with the other loads.
  Real second = 0;
  if constexpr (kKind == UpdateRule::Kind::kAdam) second = static_cast<Weight*>(data.second)[i];
  Real change = Real(static_cast<const Gradient*>(data.gradient)[i]) * Real(rule.gradient_scale) +
                Real(rule.coupled_decay) * weight;
  if constexpr (kKind != UpdateRule::Kind::kSgd) {
    Weight& stored_first = static_cast<Weight*>(data.first)[i];
    const Real first = Real(rule.keep_first) * Real(stored_first) + Real(rule.take_first) * change;
    stored_first = first;
    if constexpr (kKind == UpdateRule::Kind::kAdam) {
      second = Real(rule.keep_second) * second + Real(rule.take_second) * change * change;
      static_cast<Weight*>(data.second)[i] = second;
      change = first / (std::sqrt(second) * Real(rule.second_correction) + Real(rule.epsilon));
    } else {
      change = rule.nesterov ? change + Real(rule.keep_first) * first : first;
    }
  }
  weight = weight * Real(rule.shrink) - Real(rule.step_size) * change;
  stored = weight;
  if constexpr (!std::is_void_v<Rounded>) static_cast<Rounded*>(data.rounded)[i] = weight;
}

/// Calls `Launch<kind, Weight, Gradient, Rounded>::run(rule, data)` for the buffers' dtypes.
template <template <UpdateRule::Kind, typename, typename, typename> class Launch>
class UpdateDispatch {
 public:
  static void run(const UpdateRule& rule, const UpdateBuffers& data) {
    const c10::ScalarType narrow = data.rounded != nullptr ? data.rounded_dtype : data.weight_dtype;
    if (narrow == c10::kBFloat16) return sixteen_bit<c10::BFloat16>(rule, data);
    if (narrow == c10::kHalf) return sixteen_bit<c10::Half>(rule, data);
    if (narrow == c10::kDouble) return by_kind<double, double, void>(rule, data);
    by_kind<float, float, void>(rule, data);
  }

 private:
  template <typename Narrow>
  static void sixteen_bit(const UpdateRule& rule, const UpdateBuffers& data) {
    if (data.rounded == nullptr) return by_kind<Narrow, Narrow, void>(rule, data);
    if (data.gradient_dtype == c10::kFloat) return by_kind<float, float, Narrow>(rule, data);
    by_kind<float, Narrow, Narrow>(rule, data);
  }

  template <typename Weight, typename Gradient, typename Rounded>
  static void by_kind(const UpdateRule& rule, const UpdateBuffers& data) {
    using Kind = UpdateRule::Kind;
    switch (rule.kind) {
      case Kind::kAdam:
        return Launch<Kind::kAdam, Weight, Gradient, Rounded>::run(rule, data);
      case Kind::kSgd:
        return Launch<Kind::kSgd, Weight, Gradient, Rounded>::run(rule, data);
      case Kind::kSgdMomentum:
        return Launch<Kind::kSgdMomentum, Weight, Gradient, Rounded>::run(rule, data);
    }
  }
};

}  // namespace zeroshard
