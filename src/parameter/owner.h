#pragma once

#include <memory>
#include <string_view>

#include "device/stopwatch.h"
#include "parameter/sharded_parameter.h"

namespace zeroshard {

/// What the lower layers need from the engine that trains a parameter. They reach an engine only
/// through this interface, by `ShardedParameter::owner`.
class ParameterOwner {
 public:
  virtual ~ParameterOwner() = default;

  // For operations on the parameter.

  /// Collective. Some rank needs `parameter`. Starts gathering it, unless it is unsharded or on its
  /// way, and starts gathering the parameters that are likely to be needed next.
  virtual void start_unshard(ShardedParameter& parameter, const TaskContext& context) = 0;
  /// Whether this rank expects the weights to change after its present micro-batch.
  virtual bool update_follows() const = 0;
  /// Whether the parameter will be needed again so soon that it should stay unsharded.
  virtual bool expects(const ShardedParameter& parameter) const = 0;
  /// This rank has routed so many tokens to each expert of the stack.
  virtual void note_routing(const ShardedParameter& stack, std::span<const int64_t> tokens) = 0;
  /// Times the waits for gathers.
  virtual Stopwatch& stopwatch() = 0;

  /// Throws unless the operator `op` may write to the parameter now, with no guard.
  virtual void check_write(const ShardedParameter& parameter, std::string_view op) = 0;
  /// Gives the parameter these whole values on every rank. The other ranks need not make the call.
  /// `unrounded` is as `GuardState::copies`.
  virtual void write(ShardedParameter& parameter, at::Tensor values, at::Tensor unrounded) = 0;

  // For GatheredParameters guards.

  /// A writable guard has changed the parameter's shard, and the master weights must follow.
  virtual void after_guarded_write(ShardedParameter& parameter) = 0;

  // For saving and loading. `use` names the user's call in errors.

  /// The most precise copy of this rank's range: the master weights, or else the shard itself.
  virtual LocalVector master(const ShardedParameter& parameter) = 0;
  /// The dtype that the parameter had before the owner gave it the config's precision.
  virtual at::ScalarType given_dtype(const ShardedParameter& parameter) const = 0;
  /// Throws if a failed load has left a mixture of old and new values.
  virtual void refuse_if_half_loaded(std::string_view use) const = 0;
  /// Throws if a parameter has been added, removed, replaced or reshaped under the owner.
  virtual void refuse_if_model_changed() const = 0;
  /// The caller is about to overwrite masters and shards. Throws if that is not possible now.
  virtual void before_write(std::string_view use) = 0;
  /// Collective. The shards have been overwritten, and the persistent copies must follow.
  virtual void after_write() = 0;
  /// The caller may have overwritten only some of the weights.
  virtual void after_failed_write() = 0;
};

}  // namespace zeroshard
