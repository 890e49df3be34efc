#include <algorithm>

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "kernels/cuda.h"
#include "kernels/scalar_lanes.h"

namespace zeroshard::cuda {
namespace {

constexpr int kThreads = 256;

unsigned blocks_for(int64_t items) {
  return static_cast<unsigned>(std::min<int64_t>((items + kThreads - 1) / kThreads, 1 << 16));
}

__device__ int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ int64_t thread_count() { return int64_t{gridDim.x} * blockDim.x; }

// Each loop iteration handles one Philox counter, which yields four elements that lie 16 apart.
__global__ void fill_kernel(RandomFill fill, int64_t first, int64_t count, int64_t counters,
                            float* out) {
  using Generator = Philox<ScalarLanes>;
  for (int64_t i = thread_index(); i < counters; i += thread_count()) {
    const int64_t counter = first / kTileElements * kTileCounters + i;
    const auto four = Generator::values(fill, Generator::words_at(counter, 0, fill.key));
    const float values[] = {four.a, four.b, four.c, four.d};
    int64_t element = counter / kTileCounters * kTileElements + counter % kTileCounters - first;
    for (const float value : values) {
      if (element >= 0 && element < count) out[element] = value;
      element += kTileCounters;
    }
  }
}

template <UpdateRule::Kind kKind, typename Weight, typename Gradient, typename Rounded>
__global__ void update_kernel(UpdateRule rule, UpdateBuffers data) {
  for (int64_t i = thread_index(); i < data.count; i += thread_count()) {
    update_element<kKind, Weight, Gradient, Rounded>(rule, data, i);
  }
}

template <UpdateRule::Kind kKind, typename Weight, typename Gradient, typename Rounded>
struct DeviceUpdate {
  static void run(const UpdateRule& rule, const UpdateBuffers& data) {
    update_kernel<kKind, Weight, Gradient, Rounded>
        <<<blocks_for(data.count), kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(rule, data);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
};

}  // namespace

std::string uuid(c10::Device device) {
  cudaDeviceProp properties{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device.index()));
  return {properties.uuid.bytes, sizeof properties.uuid.bytes};
}

void fill(const RandomFill& fill, int64_t first, int64_t count, float* out, c10::Device device) {
  if (count == 0) return;
  const c10::cuda::CUDAGuard guard(device);
  const int64_t tiles = (first + count - 1) / kTileElements - first / kTileElements + 1;
  const int64_t counters = tiles * kTileCounters;
  fill_kernel<<<blocks_for(counters), kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(
      fill, first, count, counters, out);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

void update(const UpdateRule& rule, const UpdateBuffers& data, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  UpdateDispatch<DeviceUpdate>::run(rule, data);
}

}  // namespace zeroshard::cuda
