#pragma once

#include <string_view>

#include <c10/core/Device.h>

namespace zeroshard::simulator {

inline constexpr int kMostDevices = 64;

/// The number of GPUs that CUDA_VISIBLE_DEVICES leaves to this process.
c10::DeviceIndex device_count();
/// The GPU's index on the host, whichever GPUs are visible.
int physical_index(c10::Device device);

/// The current device belongs to a thread, and every new thread starts on device 0.
c10::Device current_device();
void set_current_device(c10::Device device);
/// `device`, or the current device if `device` has no index.
c10::Device with_index(c10::Device device);

/// Notes that `operation` makes a context on `device`, which is a fault on another rank's GPU. A
/// real context takes some hundreds of MiB, so the GPU would run out of memory first.
void use_context(c10::Device device, std::string_view operation);

}  // namespace zeroshard::simulator
