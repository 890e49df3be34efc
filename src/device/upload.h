#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include "base/plain_tensors.h"

namespace zeroshard {

/// Like `tensor.to(device, dtype)`, but the host does not wait for a GPU. The values go through
/// pinned memory of their own, so the caller may change `tensor` as soon as this call returns.
inline at::Tensor upload(const at::Tensor& tensor, at::Device device,
                         std::optional<at::ScalarType> dtype = std::nullopt) {
  const at::ScalarType wanted = dtype.value_or(tensor.scalar_type());
  if (!tensor.is_cpu() || device.is_cpu()) return tensor.to(device, wanted);
  at::Tensor pinned;
  {
    const PlainTensors plain;
    pinned = at::empty(tensor.sizes(), at::TensorOptions(wanted).pinned_memory(true));
  }
  return pinned.copy_(tensor).to(device, wanted, /*non_blocking=*/true);
}

}  // namespace zeroshard
