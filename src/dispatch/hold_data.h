#pragma once

#include "dispatch/scope.h"
#include "parameter/unshard.h"

namespace zeroshard {

/// Gives the tensors their data for as long as the result lives, so that a weight is gathered once
/// for all the pieces of a computation.
inline std::optional<UnshardGuard> hold_data(at::TensorList tensors) {
  std::vector<ParameterPtr> parameters;
  for (const at::Tensor& tensor : tensors) {
    ManagedStorage* storage = ManagedStorage::of(tensor);
    if (storage == nullptr) continue;
    recognize_parameter(tensor, *storage);
    storage->materialize_if_deferred();
    if (storage->parameter() != nullptr) parameters.push_back(storage->parameter()->share());
  }
  return parameters.empty() ? std::nullopt : std::optional(UnshardGuard::for_operation(parameters));
}

}  // namespace zeroshard
