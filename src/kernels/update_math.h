#pragma once

// The CPU and CUDA share this code, which applies the optimizer to one element: it unscales and
// clips the gradient, updates the weight, and rounds the weight to the compute dtype.

#include <cmath>
#include <compare>
#include <cstdint>
#include <type_traits>

#include <c10/core/ScalarType.h>

#include "kernels/float_types.h"
#include "kernels/inline.h"

namespace zeroshard {

/// The coefficients of one optimizer step. `update_element` shows how each one is used.
struct UpdateRule {
  enum class Kind : uint8_t { kAdam, kAdam8bit, kSgd, kSgdMomentum };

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
  /// For 8-bit Adam: this plus an element's index seeds the rounding of the element's moments.
  uint32_t noise = 0;
  /// For 8-bit Adam: the change that moves a weight by the learning rate.
  float full_step = 1;
};

/// What selects the code of an update. Parameters of the same form can share a launch.
struct UpdateForm {
  UpdateRule::Kind kind;
  c10::ScalarType weight, gradient;
  c10::ScalarType narrow;  // Of the rounded copy, or the weight's own dtype if there is no copy.

  auto operator<=>(const UpdateForm&) const = default;
};

/// One parameter's rule, and raw pointers to its vectors. The moments have the weight's dtype, or
/// are encoded.
struct UpdateItem {
  int64_t count = 0;
  UpdateRule rule;
  void* weight = nullptr;
  const void* gradient = nullptr;
  void* first = nullptr;
  void* second = nullptr;
  void* rounded = nullptr;  // Receives the new weight in the compute dtype. May be null.
};

// The parts of an update, in the order in which they are computed.

template <typename Gradient, typename Real>
ZEROSHARD_INLINE Real gradient_at(const UpdateItem& data, int64_t i, Real weight) {
  return widen(static_cast<const Gradient*>(data.gradient)[i]) * Real(data.rule.gradient_scale) +
         Real(data.rule.coupled_decay) * weight;
}

template <typename Real>
ZEROSHARD_INLINE Real next_first(const UpdateRule& rule, Real first, Real gradient) {
  return Real(rule.keep_first) * first + Real(rule.take_first) * gradient;
}

template <typename Real>
ZEROSHARD_INLINE Real next_second(const UpdateRule& rule, Real second, Real gradient) {
  return Real(rule.keep_second) * second + Real(rule.take_second) * gradient * gradient;
}

template <typename Real>
ZEROSHARD_INLINE Real adam_change(const UpdateRule& rule, Real first, Real second) {
  return first / (std::sqrt(second) * Real(rule.second_correction) + Real(rule.epsilon));
}

template <typename Weight, typename Rounded, typename Real>
ZEROSHARD_INLINE void store_weight(const UpdateItem& data, int64_t i, Real weight, Real change) {
  weight = weight * Real(data.rule.shrink) - Real(data.rule.step_size) * change;
  round_into(static_cast<Weight*>(data.weight)[i], weight);
  if constexpr (!std::is_void_v<Rounded>)
    round_into(static_cast<Rounded*>(data.rounded)[i], weight);
}

/// The whole update, for every kind but 8-bit Adam, which is in update_8bit_math.h.
template <UpdateRule::Kind kKind, typename Weight, typename Gradient, typename Rounded>
ZEROSHARD_INLINE void update_element(const UpdateItem& data, int64_t i) {
  using Real = RealOf<Weight>;
  const UpdateRule& rule = data.rule;
  const Real weight = widen(static_cast<Weight*>(data.weight)[i]);
  // Load the second moment before storing anything. The buffers might alias, so the compiler cannot
  // move this load ahead of a store, and a GPU thread could not overlap it with the other loads.
  Real second = 0;
  if constexpr (kKind == UpdateRule::Kind::kAdam)
    second = widen(static_cast<Weight*>(data.second)[i]);
  Real change = gradient_at<Gradient>(data, i, weight);
  if constexpr (kKind != UpdateRule::Kind::kSgd) {
    Weight& stored_first = static_cast<Weight*>(data.first)[i];
    const Real first = next_first<Real>(rule, widen(stored_first), change);
    round_into(stored_first, first);
    if constexpr (kKind == UpdateRule::Kind::kAdam) {
      second = next_second(rule, second, change);
      round_into(static_cast<Weight*>(data.second)[i], second);
      change = adam_change(rule, first, second);
    } else {
      change = rule.nesterov ? change + Real(rule.keep_first) * first : first;
    }
  }
  store_weight<Weight, Rounded>(data, i, weight, change);
}

/// Calls `Launch<kind, Weight, Gradient, Rounded>::run(work)` for the types of a form.
template <template <UpdateRule::Kind, typename, typename, typename> class Launch>
class UpdateDispatch {
 public:
  template <typename Work>
  static void run(const UpdateForm& form, const Work& work) {
    if (form.narrow == c10::kBFloat16) return sixteen_bit<c10::BFloat16>(form, work);
    if (form.narrow == c10::kHalf) return sixteen_bit<c10::Half>(form, work);
    if (form.narrow == c10::kDouble) return by_kind<double, double, void>(form, work);
    by_kind<float, float, void>(form, work);
  }

 private:
  template <typename Narrow, typename Work>
  static void sixteen_bit(const UpdateForm& form, const Work& work) {
    if (form.weight == form.narrow) return by_kind<Narrow, Narrow, void>(form, work);
    if (form.gradient == c10::kFloat) return by_kind<float, float, Narrow>(form, work);
    by_kind<float, Narrow, Narrow>(form, work);
  }

  template <typename Weight, typename Gradient, typename Rounded, typename Work>
  static void by_kind(const UpdateForm& form, const Work& work) {
    using Kind = UpdateRule::Kind;
    switch (form.kind) {
      case Kind::kAdam:
        return Launch<Kind::kAdam, Weight, Gradient, Rounded>::run(work);
      case Kind::kAdam8bit:
        return Launch<Kind::kAdam8bit, Weight, Gradient, Rounded>::run(work);
      case Kind::kSgd:
        return Launch<Kind::kSgd, Weight, Gradient, Rounded>::run(work);
      case Kind::kSgdMomentum:
        return Launch<Kind::kSgdMomentum, Weight, Gradient, Rounded>::run(work);
    }
  }
};

}  // namespace zeroshard
