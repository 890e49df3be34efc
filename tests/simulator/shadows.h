#pragma once

#include <ATen/core/Tensor.h>

#include "simulator/memory.h"

namespace zeroshard::simulator {

/// Such as "Float[2, 3]".
std::string describe(at::ScalarType dtype, at::IntArrayRef sizes);
inline std::string describe(const at::Tensor& tensor) {
  return describe(tensor.scalar_type(), tensor.sizes());
}

/// A CPU tensor over the shadow of a device or pinned tensor, whose use by `launch` is checked. The
/// result keeps the shadow alive, but not the allocation. A pageable tensor is returned as it is.
at::Tensor shadow_of(const Launch& launch, const at::Tensor& tensor, Use use);

/// Reports and throws, as LibTorch does, unless `tensor` is on the device of `stream`.
void require_device(const std::string& operation, c10::Stream stream, const at::Tensor& tensor);

/// Keeps the calls that a CPU kernel makes away from autograd, autocast and zeroshard's fallback.
/// It also keeps the kernel on one thread, since a GPU's bits do not depend on the host's threads.
class CpuKernelScope {
 public:
  CpuKernelScope();
  CpuKernelScope(const CpuKernelScope&) = delete;
  CpuKernelScope& operator=(const CpuKernelScope&) = delete;
  ~CpuKernelScope();

 private:
  c10::impl::ExcludeDispatchKeyGuard excluded_;
  int threads_;
};

}  // namespace zeroshard::simulator
