#pragma once

#include "parameter/all_gather.h"

namespace zeroshard {

/// Collective. Starts gathering those of the parameters that have no unsharded buffer. All must be
/// materialized, and the list may name a parameter twice.
void start_unshard(Parameters parameters, Buffers buffers);

/// Collective. Fills the unsharded buffers of these parameters from their shards again, after the
/// shards have changed.
void refresh_unsharded(Parameters parameters);

/// Keeps parameters unsharded and open while it lives. At its end, each parameter is resharded
/// unless something else holds it open, or its owner expects to need it soon.
class UnshardGuard {
 public:
  /// For one operation. Collective, unless all the parameters are open already. A parameter's
  /// owner does the gathering, and may prefetch other parameters.
  static UnshardGuard for_operation(Parameters parameters);
  /// For a longer stretch of code. Collective. The owners are not told, so the order of uses from
  /// which they predict is not disturbed.
  static UnshardGuard for_region(Parameters parameters, Buffers buffers);

  UnshardGuard(UnshardGuard&& other) noexcept : parameters_(std::exchange(other.parameters_, {})) {}
  UnshardGuard& operator=(UnshardGuard&&) = delete;
  ~UnshardGuard();

 private:
  UnshardGuard() = default;
  void hold(const ParameterPtr& parameter);

  c10::SmallVector<ParameterPtr, 4> parameters_;
};

/// Collective. Materializes parameters that have an owner, and keeps them unsharded and open for as
/// long as they have that owner.
void make_persistent(Parameters parameters);

}  // namespace zeroshard
