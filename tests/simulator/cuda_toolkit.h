#pragma once

// As much of CUDA as the library's .cu files use, so that they compile for the host.

#include <cstdio>
#include <tuple>

#include <c10/core/DeviceGuard.h>

#include "simulator/allocators.h"
#include "simulator/devices.h"
#include "simulator/kernel_launch.h"
#include "simulator/report.h"

#define __global__
#define __device__
#define C10_CUDA_CHECK(call) call
#define C10_CUDA_KERNEL_LAUNCH_CHECK()

#define threadIdx zeroshard::simulator::kernel_state.thread
#define blockIdx zeroshard::simulator::kernel_state.block
#define blockDim zeroshard::simulator::kernel_state.threads
#define gridDim zeroshard::simulator::kernel_state.blocks

struct cudaDeviceProp {
  struct {
    char bytes[16];
  } uuid;
};

inline void cudaGetDeviceProperties(cudaDeviceProp* properties, c10::DeviceIndex index) {
  properties->uuid = {
      {'G', static_cast<char>(zeroshard::simulator::physical_index({c10::kCUDA, index}))}};
}

#define CUDART_VERSION 13000
enum : uint8_t { cudaSuccess, cudaHostAllocDefault = 0 };
enum cudaStreamCaptureStatus : uint8_t {
  cudaStreamCaptureStatusNone,
  cudaStreamCaptureStatusActive
};

inline void cudaGetLastError() {}

inline void cudaDriverGetVersion(int* version) {
  *version = std::stoi(zeroshard::variable("ZEROSHARD_SIMULATOR_DRIVER").value_or("13000"));
}

/// The simulator has no CUDA graphs. A test sets the variable to pretend that it is recording one.
inline void cudaStreamIsCapturing(c10::Stream /*stream*/, cudaStreamCaptureStatus* status) {
  *status = zeroshard::variable("ZEROSHARD_SIMULATOR_CAPTURES") ? cudaStreamCaptureStatusActive
                                                                : cudaStreamCaptureStatusNone;
}

inline void cudaDeviceSynchronize() {
  zeroshard::simulator::synchronize_device(zeroshard::simulator::current_device());
}

inline int cudaHostAlloc(void** address, size_t bytes, int /*flags*/) {
  *address = zeroshard::simulator::pin(bytes, bytes);
  return cudaSuccess;
}

inline void cudaFreeHost(void* address) { zeroshard::simulator::unpin(address); }

namespace c10::cuda {

using CUDAGuard = DeviceGuard;

inline Stream getCurrentCUDAStream() {
  return zeroshard::simulator::current_stream(zeroshard::simulator::current_device());
}

}  // namespace c10::cuda

namespace cub {

/// A block's threads run one after another and thread 0 last. As in CUB, only the first of each
/// `kThreads` gets the whole result.
template <typename T, int kThreads>
struct BlockReduce {
  template <typename Merge>
  T Reduce(const T& own, Merge merge) {
    auto& shared = zeroshard::simulator::kernel_state.shared_memory;
    static_assert(sizeof(T) <= sizeof shared);
    T& total = *reinterpret_cast<T*>(shared.data());
    return total = threadIdx.x % kThreads == kThreads - 1 ? own : merge(total, own);
  }
};

template <typename T>
struct WarpReduce : BlockReduce<T, 32> {
  struct TempStorage {};
  explicit WarpReduce(TempStorage& /*storage*/) {}
};

}  // namespace cub

namespace zeroshard::simulator {

/// What CMakeLists.txt rewrites `kernel<<<grid>>>(arguments)` to.
template <typename Kernel, typename... Arguments>
void launch(const Grid& grid, Kernel kernel, Arguments... arguments) {
  static_assert((std::is_trivially_copyable_v<Arguments> && ...));
  KernelLaunch running(grid);
  (running.point_at_shadows(&arguments, sizeof arguments), ...);
  running.run([&] { kernel(arguments...); });
}

}  // namespace zeroshard::simulator
