// The multi-tensor kernels. table.h explains their tables.

#include <cub/block/block_reduce.cuh>
#include <cub/warp/warp_reduce.cuh>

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

// A thread updates runs of this many elements, which fill 16 bytes even in the narrowest dtype.
constexpr int kRun = 8;

/// Whether a whole run can be loaded from element `i` on, in pieces of 16 bytes.
__device__ bool has_run(const UpdateItem& item, int64_t i, bool has_plain_moments) {
  const auto bits = [](const void* address) { return reinterpret_cast<uintptr_t>(address); };
  const uintptr_t moments = has_plain_moments ? bits(item.first) | bits(item.second) : 0;
  return i + kRun <= item.count &&
         (bits(item.weight) | bits(item.gradient) | bits(item.rounded) | moments) % 16 == 0;
}

template <typename T>
ZEROSHARD_INLINE Pack<T, kRun>& run_of(const void* vector, int64_t i) {
  return static_cast<Pack<T, kRun>*>(const_cast<void*>(vector))[i / kRun];
}

/// A run of weights and gradients in registers.
template <typename Weight, typename Gradient, typename Rounded>
struct LoadedRun {
  ZEROSHARD_INLINE LoadedRun(const UpdateItem& whole, int64_t i)
      : weight(run_of<Weight>(whole.weight, i)), gradient(run_of<Gradient>(whole.gradient, i)) {}

  /// Shows the run to the code for one element. This is no member, because a struct that points
  /// into itself cannot stay in registers.
  ZEROSHARD_INLINE UpdateItem as_item(const UpdateItem& whole, int64_t i) {
    UpdateItem item{kRun,    whole.rule, weight.values, gradient.values,
                    nullptr, nullptr,    rounded.values};
    item.rule.noise += static_cast<uint32_t>(i);
    return item;
  }

  ZEROSHARD_INLINE void store(const UpdateItem& whole, int64_t i) const {
    run_of<Weight>(whole.weight, i) = weight;
    if constexpr (!std::is_void_v<Rounded>) run_of<Rounded>(whole.rounded, i) = rounded;
  }

  Pack<Weight, kRun> weight;
  Pack<Gradient, kRun> gradient;
  Pack<std::conditional_t<std::is_void_v<Rounded>, Weight, Rounded>, kRun> rounded{};
};

template <UpdateRule::Kind kKind, typename Weight, typename Gradient, typename Rounded>
ZEROSHARD_INLINE void update_run(const UpdateItem& item, int64_t i) {
  constexpr bool kHasFirst = kKind != UpdateRule::Kind::kSgd;
  constexpr bool kHasSecond = kKind == UpdateRule::Kind::kAdam;
  LoadedRun<Weight, Gradient, Rounded> run(item, i);
  Pack<Weight, kRun> first{};
  Pack<Weight, kRun> second{};
  if constexpr (kHasFirst) first = run_of<Weight>(item.first, i);
  if constexpr (kHasSecond) second = run_of<Weight>(item.second, i);
  UpdateItem own = run.as_item(item, i);
  own.first = first.values;
  own.second = second.values;
  ZEROSHARD_UNROLL
  for (int j = 0; j < kRun; ++j) update_element<kKind, Weight, Gradient, Rounded>(own, j);
  run.store(item, i);
  if constexpr (kHasFirst) run_of<Weight>(item.first, i) = first;
  if constexpr (kHasSecond) run_of<Weight>(item.second, i) = second;
}

/// The first element of this thread's first run.
ZEROSHARD_INLINE int64_t first_run(const Share<UpdateItem>& share) {
  return share.first + int64_t{threadIdx.x} * (kRun - 1);
}

template <UpdateRule::Kind kKind, typename Weight, typename Gradient, typename Rounded>
__global__ void update_kernel(Table<UpdateItem> table) {
  const Share<UpdateItem> share = share_of(table, blockIdx.x);
  if (first_run(share) >= share.end) return;
  const UpdateItem item = *share.item;
  for (int64_t i = first_run(share); i < share.end; i += kThreads * kRun) {
    if (has_run(item, i, /*has_plain_moments=*/true)) {
      update_run<kKind, Weight, Gradient, Rounded>(item, i);
      continue;
    }
    for (int64_t j = i; j < i + kRun && j < share.end; ++j)
      update_element<kKind, Weight, Gradient, Rounded>(item, j);
  }
}

// 8-bit Adam takes two launches. The first finds each block's new scales, and the second overwrites
// the codes and the scales. The second takes the old scales from `scales` too, so that no thread
// reads a scale that another thread has already replaced. A warp's runs make up one block.
constexpr int kWarp = 32;
static_assert(kWarp * kRun == kMomentBlock);
constexpr int64_t kRoundsInTile = kTableTile / (kThreads * kRun);

/// The place in `scales` of the old and the new scales of element `i`.
ZEROSHARD_INLINE int64_t scales_of(int64_t tile, int64_t i) {
  return (tile * kTableTile + i % kTableTile) / kMomentBlock * 2;
}

/// A run's codes in registers. They follow a block's scale, and so are aligned to only 4 bytes.
struct LoadedCodes {
  struct alignas(4) Codes {
    uint8_t values[kRun];
  };

  ZEROSHARD_INLINE LoadedCodes(const MomentBlock& whole, int j)
      : first(*reinterpret_cast<const Codes*>(whole.first + j)),
        second(*reinterpret_cast<const Codes*>(whole.second + j)) {}

  ZEROSHARD_INLINE MomentBlock as_block(MomentBlock block) {
    block.start = 0;
    block.first = first.values;
    block.second = second.values;
    return block;
  }

  ZEROSHARD_INLINE void store(const MomentBlock& whole, int j) const {
    *reinterpret_cast<Codes*>(whole.first + j) = first;
    *reinterpret_cast<Codes*>(whole.second + j) = second;
  }

  Codes first;
  Codes second;
};

struct LargerMagnitudes {
  __device__ MomentPair operator()(MomentPair a, MomentPair b) const {
    return {magnitude_bits(a.first) > magnitude_bits(b.first) ? a.first : b.first,
            magnitude_bits(a.second) > magnitude_bits(b.second) ? a.second : b.second};
  }
};

template <typename Weight, typename Gradient>
__global__ void scales_kernel(Table<UpdateItem> table, MomentPair* scales) {
  const int64_t tile = blockIdx.x / kRoundsInTile;
  const Share<UpdateItem> share = share_of(table, tile);
  const int64_t i = first_run(share) + blockIdx.x % kRoundsInTile * kThreads * kRun;
  const auto start = static_cast<int>(i % kMomentBlock);
  if (i - start >= share.end) return;
  const UpdateItem item = *share.item;
  const MomentBlock block(item, i / kMomentBlock);
  const MomentPair before = block.scales();
  const LargerMagnitudes larger;
  MomentPair own{0, 0};
  if (has_run(item, i, /*has_plain_moments=*/false)) {
    LoadedRun<Weight, Gradient, void> run(item, i);
    LoadedCodes codes(block, start);
    const UpdateItem run_item = run.as_item(item, i);
    const MomentBlock run_block = codes.as_block(block);
    ZEROSHARD_UNROLL
    for (int j = 0; j < kRun; ++j)
      own = larger(own, next_moments<Weight, Gradient>(run_item, run_block, j, before));
  } else {
    for (int j = start; j < start + kRun && block.start + j < share.end; ++j)
      own = larger(own, next_moments<Weight, Gradient>(item, block, j, before));
  }
  // A whole warp reduces by shuffles, and leaves this storage alone.
  typename cub::WarpReduce<MomentPair>::TempStorage unused;
  const MomentPair all = cub::WarpReduce<MomentPair>(unused).Reduce(own, larger);
  if (start != 0) return;
  scales[scales_of(tile, i)] = before;
  scales[scales_of(tile, i) + 1] = {std::fabs(all.first), std::fabs(all.second)};
}

template <typename Weight, typename Gradient, typename Rounded>
__global__ void update_8bit_kernel(Table<UpdateItem> table, const MomentPair* scales) {
  const Share<UpdateItem> share = share_of(table, blockIdx.x);
  if (first_run(share) >= share.end) return;
  const UpdateItem item = *share.item;
  for (int64_t i = first_run(share); i < share.end; i += kThreads * kRun) {
    const MomentBlock block(item, i / kMomentBlock);
    const MomentPair before = scales[scales_of(blockIdx.x, i)];
    const MomentPair after = scales[scales_of(blockIdx.x, i) + 1];
    const auto start = static_cast<int>(i % kMomentBlock);
    if (has_run(item, i, /*has_plain_moments=*/false)) {
      LoadedRun<Weight, Gradient, Rounded> run(item, i);
      LoadedCodes codes(block, start);
      const UpdateItem run_item = run.as_item(item, i);
      const MomentBlock run_block = codes.as_block(block);
      ZEROSHARD_UNROLL
      for (int j = 0; j < kRun; ++j) {
        finish_element<Weight, Rounded>(
            run_item, run_block, j, next_moments<Weight, Gradient>(run_item, run_block, j, before),
            after);
      }
      run.store(item, i);
      codes.store(block, start);
    } else {
      for (int j = start; j < start + kRun && block.start + j < share.end; ++j) {
        finish_element<Weight, Rounded>(
            item, block, j, next_moments<Weight, Gradient>(item, block, j, before), after);
      }
    }
    if (start == 0) block.set_scales(after);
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
          <<<work.table.tiles * kRoundsInTile, kThreads, 0, stream>>>(work.table, work.scales);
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
