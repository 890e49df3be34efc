#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace zeroshard {

/// The dispatch key that routes operations to paging. Upstream has considered deleting it;
/// TESTING_ONLY_GenericWrapper would serve as well.
inline constexpr c10::DispatchKey kDispatchKey = c10::DispatchKey::DeferredInit;

/// While it lives, this thread makes plain tensors: no paging, autograd or autocast, and none of
/// the immutable ones that a caller's InferenceMode would give.
class PlainTensors {
  c10::InferenceMode mutable_{false};  // Turns grad mode on, so it comes first.
  c10::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard excluded_{c10::autocast_dispatch_keyset.add(kDispatchKey)};
};

}  // namespace zeroshard
