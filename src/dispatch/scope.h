#pragma once

#include <optional>

#include "parameter/managed_storage.h"

namespace zeroshard {

/// One entry in a thread's stack of scopes. The innermost live entry decides whether factories are
/// deferred. Entries may end in any order, but on the thread that began them.
class Scope {
 public:
  /// With no home, it pauses the scopes around it.
  explicit Scope(std::optional<ShardingSpec> home);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

  /// The home for new tensors, or null outside a scope and in a pause.
  static const ShardingSpec* current();
  /// The home of the innermost scope, paused or not.
  static const ShardingSpec* enclosing();

  /// Keeps an eye on a new tensor, since nothing announces that it has become a parameter.
  static void watch(const at::Tensor& tensor);
  /// Shards the watched tensors that now require grad, in the order of their creation.
  static void sweep();

 private:
  std::optional<ShardingSpec> home_;
};

/// Shards the page of `tensor` if this use shows that it is a parameter.
void notice(const at::Tensor& tensor, Page& page);

/// Makes `tensor` a parameter in `home`, with its present values, and returns its page.
PagePtr adopt(const at::Tensor& tensor, const ShardingSpec& home,
              std::optional<int64_t> id = std::nullopt);

/// Whether the tensor is all of its page, in order.
bool fills_page(const at::Tensor& tensor, const Page& page);

}  // namespace zeroshard
