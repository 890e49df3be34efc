#pragma once

#include <memory>
#include <optional>

#include "parameter/managed_storage.h"

namespace zeroshard {

/// One entry in a thread's stack of scopes, which is what a ZeroInit or a ZeroInit::Pause holds.
/// The innermost entry decides whether factory calls are deferred. Entries may end in any order,
/// and on any thread.
class Scope {
 public:
  /// New tensors get `spec`. A scope without a spec pauses the scopes around it.
  explicit Scope(std::optional<ShardingSpec> spec);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

  /// The spec for new tensors. Null outside a scope, and during a pause.
  static const ShardingSpec* current();
  /// The spec of the innermost scope that has one, even during a pause.
  static const ShardingSpec* enclosing();
  /// Whether the innermost entry is a pause.
  static bool is_paused();

  /// Adds a new tensor to this thread's watch list. `register_parameter` has no hook, so the only
  /// sign that a tensor has become a parameter is that it requires grad when it is next looked at.
  static void watch(const at::Tensor& tensor);
  /// Shards the watched tensors that now require grad, in the order in which they were made.
  static void shard_watched_parameters();

  struct Entry;

 private:
  std::shared_ptr<Entry> entry_;
};

/// To be called before each use of `tensor`, whose storage is `storage`. Shards the storage if the
/// tensor has become a parameter, and gives the tensor the parameter's present dtype and device.
void recognize_parameter(const at::Tensor& tensor, ManagedStorage& storage);

}  // namespace zeroshard
