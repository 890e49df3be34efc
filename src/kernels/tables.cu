// The multi-tensor kernels. table.h explains their tables.

#include <cub/block/block_reduce.cuh>

#include "kernels/cuda.h"
#include "kernels/device_code.h"
#include "kernels/float_types.h"

namespace zeroshard::cuda {
namespace {

// A thread loads this many values before it uses the first, so that the loads overlap.
constexpr int kLoads = 8;

/// This thread's elements of its block's tile: `first`, and every kThreads-th one up to `end`.
template <typename Item>
struct Share {
  const Item* item;
  int64_t first;
  int64_t end;
};

template <typename Item>
__device__ Share<Item> share_of(const Table<Item>& table) {
  int64_t low = 0;
  for (int64_t high = table.row_count - 1; low < high;) {
    const int64_t middle = (low + high + 1) / 2;
    if (table.rows[middle].first_tile <= blockIdx.x) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const Item* item = &table.rows[low].item;
  const int64_t begin = (blockIdx.x - table.rows[low].first_tile) * kTableTile;
  const int64_t count = item->count;
  return {item, begin + threadIdx.x, begin + kTableTile < count ? begin + kTableTile : count};
}

template <UpdateRule::Kind kKind, typename Weight, typename Gradient, typename Rounded>
__global__ void update_kernel(Table<UpdateItem> table) {
  const Share<UpdateItem> share = share_of(table);
  if (share.first >= share.end) return;
  const UpdateItem item = *share.item;
  for (int64_t i = share.first; i < share.end; i += kThreads)
    update_element<kKind, Weight, Gradient, Rounded>(item, i);
}

template <UpdateRule::Kind kKind, typename Weight, typename Gradient, typename Rounded>
struct DeviceUpdate {
  static void run(const Table<UpdateItem>& table) {
    update_kernel<kKind, Weight, Gradient, Rounded>
        <<<table.tiles, kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(table);
  }
};

struct Add {
  __device__ double operator()(double a, double b) const { return a + b; }
};

template <typename T>
__global__ void squares_kernel(Table<SquaresItem> table, double* out) {
  const Share<SquaresItem> share = share_of(table);
  const T* values = static_cast<const T*>(share.item->values);
  RealOf<T> sum = 0;
  for (int64_t i = share.first; i < share.end; i += kLoads * kThreads) {
    RealOf<T> loaded[kLoads];
    ZEROSHARD_UNROLL
    for (int j = 0; j < kLoads; ++j)
      loaded[j] = i + j * kThreads < share.end ? RealOf<T>(values[i + j * kThreads]) : 0;
    for (const RealOf<T> value : loaded) sum += value * value;
  }
  const double all = cub::BlockReduce<double, kThreads>().Reduce(double{sum}, Add());
  if (threadIdx.x == 0) out[blockIdx.x] = all;
}

template <typename From, typename To>
__global__ void convert_kernel(Table<ConversionItem> table, float scale) {
  using Real = RealOf<To>;
  const Share<ConversionItem> share = share_of(table);
  if (share.first >= share.end) return;
  const ConversionItem item = *share.item;
  const From* from = static_cast<const From*>(item.from);
  To* to = static_cast<To*>(item.to);
  const int64_t given = item.given < share.end ? item.given : share.end;
  for (int64_t first = share.first; first < share.end; first += kLoads * kThreads) {
    Real loaded[kLoads];
    ZEROSHARD_UNROLL
    for (int j = 0; j < kLoads; ++j) {
      const int64_t i = first + j * kThreads;
      loaded[j] = i < given ? Real(from[i]) * scale : 0;
      if (item.adds && i < share.end) loaded[j] += Real(to[i]);
    }
    ZEROSHARD_UNROLL
    for (int j = 0; j < kLoads; ++j) {
      if (first + j * kThreads < share.end) to[first + j * kThreads] = loaded[j];
    }
  }
}

}  // namespace

void update(const Table<UpdateItem>& table, const UpdateForm& form, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  UpdateDispatch<DeviceUpdate>::run(form, table);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

void squares(const Table<SquaresItem>& table, c10::ScalarType dtype, double* out,
             c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  with_float_type(dtype, [&]<typename T>(T /*zero*/) {
    squares_kernel<T><<<table.tiles, kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(table, out);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

void convert(const Table<ConversionItem>& table, c10::ScalarType from, c10::ScalarType to,
             float scale, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  with_float_type(from, [&]<typename From>(From /*zero*/) {
    with_float_type(to, [&]<typename To>(To /*zero*/) {
      convert_kernel<From, To>
          <<<table.tiles, kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(table, scale);
    });
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace zeroshard::cuda
