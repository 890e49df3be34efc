#include "simulator/shadows.h"

#include <omp.h>

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>

#include "base/plain_tensors.h"
#include "simulator/report.h"

namespace zeroshard::simulator {

std::string describe(at::ScalarType dtype, at::IntArrayRef sizes) {
  std::string out = std::string(c10::toString(dtype)) + "[";
  for (const int64_t size : sizes) out += (out.back() == '[' ? "" : ", ") + std::to_string(size);
  return out + "]";
}

at::Tensor shadow_of(const Launch& launch, const at::Tensor& tensor, Use use) {
  if (tensor.numel() == 0)
    return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  if (!tensor.is_cuda()) {
    const std::scoped_lock lock(state_mutex());
    Block* pinned = find_block(tensor.const_data_ptr());
    if (pinned == nullptr || !pinned->is_pinned()) return tensor;
    if (pinned->tensor.empty()) pinned->tensor = describe(tensor);
  }
  const size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  const auto shadow = access(launch, tensor.const_data_ptr(), static_cast<int64_t>(bytes), use);
  c10::Storage storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes),
                       c10::InefficientStdFunctionContext::makeDataPtr(
                           shadow.get(), [shadow](void*) {}, at::kCPU),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

void require_device(const std::string& operation, c10::Stream stream, const at::Tensor& tensor) {
  if (tensor.device() == stream.device()) return;
  const std::string fault = text("mixed devices: ", operation, " on ", describe(stream),
                                 " is given a tensor ", describe(tensor), " on ", tensor.device());
  report(fault + ".");
  TORCH_CHECK(false, "Expected all tensors to be on the same device, but found ", fault);
}

CpuKernelScope::CpuKernelScope()
    : excluded_((c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset)
                    .add(kDispatchKey)),
      threads_(at::get_num_threads()) {
  ::omp_set_num_threads(1);
}

CpuKernelScope::~CpuKernelScope() { ::omp_set_num_threads(threads_); }

}  // namespace zeroshard::simulator
