#include "kernels/cuda.h"
#include "kernels/device_code.h"
#include "kernels/scalar_lanes.h"

namespace zeroshard::cuda {
namespace {

// Each loop iteration handles one Philox counter, which yields four elements that lie 16 apart.
__global__ void fill_kernel(RandomFill fill, int64_t first, int64_t count, int64_t counters,
                            float* out) {
  using Generator = Philox<ScalarLanes>;
  for (int64_t i = thread_index(); i < counters; i += thread_count()) {
    const int64_t counter = first / kTileElements * kTileCounters + i;
    const auto four =
        Generator::values(fill, Generator::words(Generator::counter_at(counter, 0), fill.key));
    const float values[] = {four.a, four.b, four.c, four.d};
    int64_t element = counter / kTileCounters * kTileElements + counter % kTileCounters - first;
    for (const float value : values) {
      if (element >= 0 && element < count) out[element] = value;
      element += kTileCounters;
    }
  }
}

}  // namespace

std::string uuid(c10::Device device) {
  cudaDeviceProp properties{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device.index()));
  return {properties.uuid.bytes, sizeof properties.uuid.bytes};
}

std::pair<int, int> versions() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return {driver, CUDART_VERSION};
}

bool is_capturing(c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  C10_CUDA_CHECK(cudaStreamIsCapturing(c10::cuda::getCurrentCUDAStream(), &status));
  return status != cudaStreamCaptureStatusNone;
}

void* allocate_host(int64_t bytes, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  void* address = nullptr;
  if (cudaHostAlloc(&address, bytes, cudaHostAllocDefault) == cudaSuccess) return address;
  cudaGetLastError();  // Otherwise the next launch would report this error again.
  fail("out of host memory while pinning ", bytes >> 20, " MiB. Use more ranks or hosts.");
}

void free_host(void* address, c10::Device device) {
  try {
    const c10::cuda::CUDAGuard guard(device);
    cudaDeviceSynchronize();
    cudaFreeHost(address);
  } catch (const c10::Error&) {  // CUDA has failed or shut down.
  }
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

}  // namespace zeroshard::cuda
