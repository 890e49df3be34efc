// The multi-tensor kernels. table.h explains their tables.

#include <cub/block/block_reduce.cuh>

#include "kernels/cuda.h"
#include "kernels/device_code.h"
#include "kernels/float_types.h"
#include "kernels/update_8bit_math.h"

namespace zeroshard::cuda {
namespace {

// A thread loads this many values before it uses the first, so that the loads overlap.
constexpr int kLoads = 8;

/// This thread's elements of a tile: `first`, and every kThreads-th one up to `end`.
template <typename Item>
struct Share {
  const Item* item;
  int64_t first;
  int64_t end;
};

template <typename Item>
__device__ Share<Item> share_of(const Table<Item>& table, int64_t tile) {
  int64_t low = 0;
  for (int64_t high = table.row_count - 1; low < high;) {
    const int64_t middle = (low + high + 1) / 2;
    if (table.rows[middle].first_tile <= tile) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const Item* item = &table.rows[low].item;
  const int64_t begin = (tile - table.rows[low].first_tile) * kTableTile;
  const int64_t count = item->count;
  return {item, begin + threadIdx.x, begin + kTableTile < count ? begin + kTableTile : count};
}

template <UpdateRule::Kind kKind, typename Weight, typename Gradient, typename Rounded>
__global__ void update_kernel(Table<UpdateItem> table) {
  const Share<UpdateItem> share = share_of(table, blockIdx.x);
  if (share.first >= share.end) return;
  const UpdateItem item = *share.item;
  for (int64_t i = share.first; i < share.end; i += kThreads)
    update_element<kKind, Weight, Gradient, Rounded>(item, i);
}

// 8-bit Adam takes two launches. The first finds each block's new scales, and the second overwrites
// the codes and the scales. The second takes the old scales from `scales` too, so that no thread
// reads a scale that another thread has already replaced.
static_assert(kThreads == kMomentBlock);
constexpr int64_t kBlocksInTile = kTableTile / kMomentBlock;

struct LargerMagnitudes {
  __device__ MomentPair operator()(MomentPair a, MomentPair b) const {
    return {magnitude_bits(a.first) > magnitude_bits(b.first) ? a.first : b.first,
            magnitude_bits(a.second) > magnitude_bits(b.second) ? a.second : b.second};
  }
};

template <typename Weight, typename Gradient>
__global__ void scales_kernel(Table<UpdateItem> table, MomentPair* scales) {
  const Share<UpdateItem> share = share_of(table, blockIdx.x / kBlocksInTile);
  const int64_t i = share.first + blockIdx.x % kBlocksInTile * kMomentBlock;
  if (i - threadIdx.x >= share.end) return;
  const MomentBlock block(*share.item, i / kMomentBlock);
  const MomentPair before = block.scales();
  const MomentPair own =
      i < share.end ? next_moments<Weight, Gradient>(*share.item, block, threadIdx.x, before)
                    : MomentPair{0, 0};
  const MomentPair all = cub::BlockReduce<MomentPair, kThreads>().Reduce(own, LargerMagnitudes());
  if (threadIdx.x != 0) return;
  scales[2 * int64_t{blockIdx.x}] = before;
  scales[2 * int64_t{blockIdx.x} + 1] = {std::fabs(all.first), std::fabs(all.second)};
}

template <typename Weight, typename Gradient, typename Rounded>
__global__ void update_8bit_kernel(Table<UpdateItem> table, const MomentPair* scales) {
  const Share<UpdateItem> share = share_of(table, blockIdx.x);
  if (share.first >= share.end) return;
  const UpdateItem item = *share.item;
  scales += 2 * kBlocksInTile * blockIdx.x;
  for (int64_t i = share.first; i < share.end; i += kThreads, scales += 2) {
    const MomentBlock block(item, i / kMomentBlock);
    const MomentPair moments = next_moments<Weight, Gradient>(item, block, threadIdx.x, scales[0]);
    finish_element<Weight, Rounded>(item, block, threadIdx.x, moments, scales[1]);
    if (threadIdx.x == 0) block.set_scales(scales[1]);
  }
}

struct UpdateLaunch {
  Table<UpdateItem> table;
  MomentPair* scales;
};

template <UpdateRule::Kind kKind, typename Weight, typename Gradient, typename Rounded>
struct DeviceUpdate {
  static void run(const UpdateLaunch& work) {
    const auto stream = c10::cuda::getCurrentCUDAStream();
    if constexpr (kKind == UpdateRule::Kind::kAdam8bit) {
      scales_kernel<Weight, Gradient>
          <<<work.table.tiles * kBlocksInTile, kThreads, 0, stream>>>(work.table, work.scales);
      update_8bit_kernel<Weight, Gradient, Rounded>
          <<<work.table.tiles, kThreads, 0, stream>>>(work.table, work.scales);
    } else {
      update_kernel<kKind, Weight, Gradient, Rounded>
          <<<work.table.tiles, kThreads, 0, stream>>>(work.table);
    }
  }
};

struct Add {
  __device__ double operator()(double a, double b) const { return a + b; }
};

template <typename T>
__global__ void squares_kernel(Table<SquaresItem> table, double* out) {
  const Share<SquaresItem> share = share_of(table, blockIdx.x);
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
  const Share<ConversionItem> share = share_of(table, blockIdx.x);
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

void update(const Table<UpdateItem>& table, const UpdateForm& form, float* scales,
            c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  UpdateDispatch<DeviceUpdate>::run(form,
                                    UpdateLaunch{table, reinterpret_cast<MomentPair*>(scales)});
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
