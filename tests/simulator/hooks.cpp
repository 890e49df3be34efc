// What ATen asks of a CUDA library besides its kernels.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include "simulator/allocators.h"
#include "simulator/devices.h"
#include "simulator/memory.h"
#include "simulator/report.h"

namespace zeroshard::simulator {
namespace {

/// The CPU's generator under another device's name, so that the CPU's kernels can use its state.
class DeviceGenerator final : public at::CPUGeneratorImpl {
 public:
  explicit DeviceGenerator(c10::DeviceIndex index) {
    device_ = with_index({c10::kCUDA, index});
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::CUDA);
  }

 private:
  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator(device_.index());
    copy->set_state(*get_state());
    return copy;
  }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return device_count() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count(); }
  int getNumGPUs() const override { return device_count(); }
  c10::DeviceIndex current_device() const override { return simulator::current_device().index(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  void deviceSynchronize(c10::DeviceIndex index) const override {
    synchronize_device({c10::kCUDA, index});
  }

  c10::Device getDeviceFromPtr(void* data) const override {
    const std::scoped_lock lock(state_mutex());
    const Block* block = find_block(data);
    TORCH_CHECK(block != nullptr && !block->is_pinned(), "the pointer is not to device memory");
    return block->owner->device();
  }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator(); }

  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(index);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    const std::scoped_lock lock(state_mutex());
    auto& generators = lasting<std::map<c10::DeviceIndex, at::Generator>>();
    at::Generator& generator = generators[with_index({c10::kCUDA, index}).index()];
    if (!generator.defined()) generator = getNewGenerator(index);
    return generator;
  }
};

// The tests fork, so nothing that runs while the library loads may start a thread.
[[maybe_unused]] const bool kHooksRegistered = [] {
  at::CUDAHooksRegistry()->Register("CUDAHooks",
                                    [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); });
  c10::SetAllocator(c10::kCUDA, &device_allocator());
  return true;
}();

}  // namespace
}  // namespace zeroshard::simulator
