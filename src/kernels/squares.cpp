#include "kernels/squares.h"

#include <array>
#include <map>
#include <numeric>

#include <ATen/Parallel.h>

#include "kernels/cuda.h"
#include "kernels/device_table.h"

namespace zeroshard {
namespace {

template <typename T>
ZEROSHARD_VECTOR_CLONES double tile_squares(const T* values, int64_t count) {
  std::array<double, 16> sums{};
  int64_t i = 0;
  for (; i + std::ssize(sums) <= count; i += std::ssize(sums)) {
    for (size_t lane = 0; lane < sums.size(); ++lane) {
      const auto value = static_cast<double>(widen(values[i + lane]));
      sums[lane] += value * value;
    }
  }
  for (; i < count; ++i) sums[0] += static_cast<double>(values[i]) * static_cast<double>(values[i]);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

int64_t tiles_of(const at::Tensor& vector) { return ceil_div(vector.numel(), kTableTile); }

/// One sum of squares for each tile of the vectors. Tiles have a fixed size, so that the rounding
/// does not depend on the number of threads.
struct TileSums {
  explicit TileSums(const std::vector<at::Tensor>& vectors) : starts(vectors.size()) {
    const at::Device device = vectors.empty() ? at::kCPU : vectors.front().device();
    std::map<at::ScalarType, std::vector<size_t>> by_dtype;
    int64_t tiles = 0;
    for (size_t i = 0; i < vectors.size(); ++i) {
      if (vectors[i].numel() > 0) by_dtype[vectors[i].scalar_type()].push_back(i);
      tiles += tiles_of(vectors[i]);
    }
    sums = at::empty({tiles}, at::TensorOptions(at::kDouble).device(device));
    int64_t start = 0;
    for (const auto& [dtype, indices] : by_dtype) {
      double* out = sums.data_ptr<double>() + start;
      std::vector<SquaresItem> items;
      for (const size_t i : indices) {
        items.push_back({vectors[i].numel(), vectors[i].const_data_ptr()});
        starts[i] = start;
        start += tiles_of(vectors[i]);
      }
      device.is_cpu() ? on_host(items, dtype, out)
                      : cuda::library().squares(DeviceTable(items, device), dtype, out, device);
    }
  }

  static void on_host(const std::vector<SquaresItem>& items, at::ScalarType dtype, double* out) {
    with_float_type(dtype, [&]<typename T>(T /*zero*/) {
      for (const SquaresItem& item : items) {
        const int64_t tiles = ceil_div(item.count, kTableTile);
        at::parallel_for(0, tiles, 2, [&](int64_t begin, int64_t end) {
          for (int64_t tile = begin; tile < end; ++tile) {
            out[tile] = tile_squares(static_cast<const T*>(item.values) + tile * kTableTile,
                                     std::min(kTableTile, item.count - tile * kTableTile));
          }
        });
        out += tiles;
      }
    });
  }

  at::Tensor sums;
  std::vector<int64_t> starts;  // For each vector, the index of its first sum.
};

}  // namespace

at::Tensor sum_of_squares(const std::vector<at::Tensor>& vectors) {
  return add_up_squares(TileSums(vectors).sums);
}

at::Tensor add_up_squares(const at::Tensor& sums) {
  if (!sums.is_cpu()) return sums.sum();
  const double* first = sums.const_data_ptr<double>();
  return sums.new_full({}, std::accumulate(first, first + sums.numel(), 0.0));
}

std::vector<at::Tensor> partial_squares(const std::vector<at::Tensor>& vectors) {
  const TileSums all(vectors);
  std::vector<at::Tensor> parts;
  parts.reserve(vectors.size());
  for (size_t i = 0; i < vectors.size(); ++i)
    parts.push_back(all.sums.narrow(0, all.starts[i], tiles_of(vectors[i])));
  return parts;
}

}  // namespace zeroshard
