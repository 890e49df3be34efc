#include "simulator/storage_operators.h"

#include <cstring>

#include <ATen/EmptyTensor.h>
#include <ATen/ops/resize_native.h>
#include <c10/core/DeviceGuard.h>

#include "simulator/allocators.h"
#include "simulator/shadows.h"
#include "simulator/uninitialized.h"

namespace zeroshard::simulator {
namespace {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::CUDA);

at::Tensor allocate_strided(const std::string& operation, at::IntArrayRef sizes,
                            at::IntArrayRef strides, at::ScalarType dtype,
                            std::optional<at::Device> device) {
  const c10::OptionalDeviceGuard guard(device);
  const AllocationPurpose purpose(operation, describe(dtype, sizes));
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(), kDeviceKeys, dtype);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return allocate_strided("aten::empty_strided", sizes, strides, c10::dtype_or_default(dtype),
                          device);
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::OptionalDeviceGuard guard(device);
  const AllocationPurpose purpose("aten::empty", describe(c10::dtype_or_default(dtype), sizes));
  return at::detail::empty_generic(sizes, &device_allocator(), kDeviceKeys,
                                   c10::dtype_or_default(dtype), format);
}

void copy_on_devices(const at::Tensor& to, const at::Tensor& from) {
  // Between two GPUs, the source's stream copies, and each stream waits for the other.
  const c10::Stream receiving = current_stream(to.device());
  block_stream(current_stream(from.device()), clock_of(receiving));
  const Launch launch = launch_kernel("aten::copy_", current_stream(from.device()));
  const at::Tensor source = shadow_of(launch, from, Use::kRead);
  if (to.dtype() != from.dtype()) require_initialized(launch, source);
  const at::Tensor target = shadow_of(launch, to, Use::kWrite);
  // A copy of truth values would turn the pattern of uninitialized memory into `true`.
  const bool as_bytes = to.scalar_type() == at::kBool && from.scalar_type() == at::kBool;
  as_bytes ? target.view(at::kByte).copy_(source.view(at::kByte)) : target.copy_(source);
  block_stream(receiving, launch.clock);
}

at::Tensor& copy(at::Tensor& self, const at::Tensor& from, bool non_blocking) {
  if (self.numel() == 0 || self.is_same(from)) return self;
  const CpuKernelScope scope;
  if (self.is_cuda() && from.is_cuda()) {
    copy_on_devices(self, from);
    return self;
  }
  const bool downloads = from.is_cuda();
  const Launch launch =
      launch_kernel(downloads ? "aten::copy_ to the host" : "aten::copy_ to the device",
                    current_stream((downloads ? from : self).device()));
  const at::Tensor source = shadow_of(launch, from, Use::kRead);
  if (downloads) require_initialized(launch, source);
  shadow_of(launch, self, Use::kWrite).copy_(source);
  // A download into pageable memory blocks, whatever the caller asked for.
  if (!non_blocking || (downloads && !is_pinned(self.const_data_ptr()))) block_host(launch.clock);
  return self;
}

void record_tensor(at::Tensor& self, c10::Stream stream) {
  device_allocator().recordStream(self.storage().data_ptr(), stream);
}

}  // namespace

at::Tensor allocate_like(const at::Tensor& like, c10::Device device, const std::string& operation) {
  return allocate_strided(operation, like.sizes(), like.strides(), like.scalar_type(), device);
}

// The CPU's kernel would grow the storage with memcpy, so the storage is grown first.
const at::Tensor& resize_on_device(const at::Tensor& self, at::IntArrayRef sizes,
                                   std::optional<at::MemoryFormat> format) {
  const c10::Storage& storage = self.storage();
  const size_t needed =
      at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), self.storage_offset());
  if (c10::multiply_integers(sizes) > 0 && needed > storage.nbytes()) {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    const c10::DeviceGuard guard(self.device());
    const AllocationPurpose purpose("aten::resize_", describe(self.scalar_type(), sizes));
    c10::DataPtr larger = device_allocator().allocate(needed);
    if (const auto kept = static_cast<int64_t>(storage.nbytes()); kept > 0) {
      const Launch launch = launch_kernel("aten::resize_", current_stream(self.device()));
      std::memcpy(access(launch, larger.get(), kept, Use::kWrite).get(),
                  access(launch, storage.data(), kept, Use::kRead).get(), kept);
    }
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(needed);
  }
  return at::native::resize_(self, sizes, format);
}

void register_storage_operators(torch::Library& library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("resize_", &resize_on_device);
  library.impl("copy_", &copy);
  library.impl("record_stream", &record_tensor);
}

}  // namespace zeroshard::simulator
