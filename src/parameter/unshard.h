#pragma once

#include "parameter/all_gather.h"

namespace zeroshard {

/// Collective. Starts gathering those of the parameters that not every rank has whole. All must be
/// materialized, and the list may name a parameter twice.
void start_unshard(Parameters parameters, Buffers buffers);

/// Collective. Fills the unsharded buffers of these parameters from their shards again, after the
/// shards have changed.
void refresh_unsharded(Parameters parameters);

/// Collective. The ranks no longer need the parameter whole, though a rank may hold on to it.
void end_unshard(ShardedParameter& parameter);

/// The work of a parameter's `gather_task`.
void run_gather_task(ShardedParameter& parameter, const TaskContext& context);

/// Like `UnshardGuard::for_operation`, for an encoded parameter. Returns the bytes of all its
/// elements, and decodes none.
at::Tensor gather_codes(const ParameterPtr& parameter);

/// Keeps parameters unsharded and open while it lives. At its end, each parameter is resharded
/// unless something else holds it open, or its owner expects to need it soon.
class UnshardGuard {
 public:
  /// For one operation, which the other ranks need not make: the Schedule gets their help. A
  /// parameter's owner does the gathering, and may prefetch other parameters.
  static UnshardGuard for_operation(Parameters parameters);
  /// For a longer stretch of code. Collective. The owners are not told, so the order of uses from
  /// which they predict is not disturbed.
  static UnshardGuard for_region(Parameters parameters, Buffers buffers);

  UnshardGuard(UnshardGuard&& other) noexcept
      : parameters_(std::exchange(other.parameters_, {})), is_collective_(other.is_collective_) {}
  UnshardGuard& operator=(UnshardGuard&&) = delete;
  ~UnshardGuard();

 private:
  UnshardGuard() = default;
  void hold(const ParameterPtr& parameter);

  c10::SmallVector<ParameterPtr, 4> parameters_;
  bool is_collective_ = false;
};

/// Collective. Materializes parameters that have an owner, and keeps them unsharded and open for as
/// long as they have that owner.
void make_persistent(Parameters parameters);

}  // namespace zeroshard
