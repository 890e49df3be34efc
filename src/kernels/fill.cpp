#include "kernels/fill.h"

#include <algorithm>
#include <array>

#include <ATen/ATen.h>

#include "device/memory.h"
#include "kernels/cuda.h"

namespace zeroshard {
namespace {

void fill_host(const RandomFill& fill, int64_t first, int64_t count, float* out) {
  static const FillTiles kRun = fill_paths().front().run;
  while (count > 0) {
    const int64_t skipped = first % kTileElements;
    int64_t done = count / kTileElements * kTileElements;
    if (skipped == 0 && done > 0) {
      kRun(fill, first / kTileElements, done / kTileElements, out);
    } else {
      std::array<float, kTileElements> tile{};
      kRun(fill, first / kTileElements, 1, tile.data());
      done = std::min(count, kTileElements - skipped);
      std::copy_n(tile.begin() + skipped, done, out);
    }
    first += done;
    count -= done;
    out += done;
  }
}

}  // namespace

std::vector<FillPath> fill_paths() {
  std::vector<FillPath> paths;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) paths.push_back({"AVX-512", fill_tiles_avx512});
  if (__builtin_cpu_supports("avx2")) paths.push_back({"AVX2", fill_tiles_avx2});
#endif
  paths.push_back({"portable", fill_tiles_portable});
  return paths;
}

void fill_random(const RandomFill& fill, int64_t first, const at::Tensor& out) {
  const at::Tensor floats =
      out.scalar_type() == at::kFloat ? out : scratch_vector(out.numel(), at::kFloat, out.device());
  if (out.is_cpu()) {
    fill_host(fill, first, out.numel(), floats.data_ptr<float>());
  } else {
    cuda::library().fill(fill, first, out.numel(), floats.data_ptr<float>(), out.device());
  }
  if (!floats.is_same(out)) out.copy_(floats);
}

}  // namespace zeroshard
