#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace zeroshard {

/// The dispatch key that sends operations on sharded parameters to the library's dispatcher
/// fallback. PyTorch has considered deleting this key. If it is deleted,
/// TESTING_ONLY_GenericWrapper can replace it.
inline constexpr c10::DispatchKey kDispatchKey = c10::DispatchKey::DeferredInit;

/// A scope guard for the library's own tensor operations. It turns off the dispatcher fallback,
/// autograd and autocast on this thread. It also leaves a caller's InferenceMode, because tensors
/// created in that mode cannot be modified outside it.
class PlainTensors {
  // InferenceMode(false) turns grad mode on, so it must be declared before the NoGradGuard.
  c10::InferenceMode mutable_{false};
  c10::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard excluded_{c10::autocast_dispatch_keyset.add(kDispatchKey)};
};

}  // namespace zeroshard
