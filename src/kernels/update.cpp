#include "kernels/update.h"

#include <array>
#include <map>

#include <ATen/Parallel.h>

#include "kernels/cuda.h"
#include "kernels/device_table.h"
#include "kernels/update_8bit_math.h"

namespace zeroshard {
namespace {

template <UpdateRule::Kind kKind, typename Weight, typename Gradient, typename Rounded>
struct HostUpdate {
  // `item` is passed by value, so that the compiler knows that the loop's stores cannot change it.
  ZEROSHARD_VECTOR_CLONES static void loop(const UpdateItem item, int64_t begin, int64_t end) {
#pragma GCC ivdep
    for (int64_t i = begin; i < end; ++i) update_element<kKind, Weight, Gradient, Rounded>(item, i);
  }

  static void run(const UpdateItem& item) {
    at::parallel_for(0, item.count, /*grain_size=*/1 << 15,
                     [&](int64_t begin, int64_t end) { loop(item, begin, end); });
  }
};

template <typename Weight, typename Gradient, typename Rounded>
struct HostUpdate<UpdateRule::Kind::kAdam8bit, Weight, Gradient, Rounded> {
  ZEROSHARD_VECTOR_CLONES static void loop(const UpdateItem item, int64_t begin, int64_t end) {
    std::array<float, kMomentBlock> firsts{};
    std::array<float, kMomentBlock> seconds{};
    for (int64_t index = begin; index < end; ++index) {
      const MomentBlock block(item, index);
      const auto count =
          static_cast<int>(std::min<int64_t>(kMomentBlock, item.count - block.start));
      const MomentPair before = block.scales();
      int32_t largest_first = 0;
      int32_t largest_second = 0;
      for (int j = 0; j < count; ++j) {
        const MomentPair moments = next_moments<Weight, Gradient>(item, block, j, before);
        firsts[j] = moments.first;
        seconds[j] = moments.second;
        largest_first = std::max(largest_first, magnitude_bits(moments.first));
        largest_second = std::max(largest_second, magnitude_bits(moments.second));
      }
      const MomentPair scales{from_magnitude_bits(largest_first),
                              from_magnitude_bits(largest_second)};
#pragma GCC ivdep
      for (int j = 0; j < count; ++j)
        finish_element<Weight, Rounded>(item, block, j, {firsts[j], seconds[j]}, scales);
      block.set_scales(scales);
    }
  }

  static void run(const UpdateItem& item) {
    at::parallel_for(0, ceil_div(item.count, kMomentBlock), /*grain_size=*/128,
                     [&](int64_t begin, int64_t end) { loop(item, begin, end); });
  }
};

void* address(const at::Tensor& tensor) { return tensor.defined() ? tensor.data_ptr() : nullptr; }

}  // namespace

void fused_update(std::span<const Update> updates) {
  std::map<UpdateForm, std::vector<UpdateItem>> launches;
  std::vector<at::Tensor> gradients;  // Keeps converted gradients alive until their launch.
  for (const auto& [rule, weight, given, first, second, rounded] : updates) {
    if (weight.numel() == 0) continue;
    const at::ScalarType narrow = (rounded.defined() ? rounded : weight).scalar_type();
    const at::Tensor gradient =
        given.scalar_type() == narrow ? given : given.to(weight.scalar_type());
    const UpdateForm form{rule.kind, weight.scalar_type(), gradient.scalar_type(), narrow};
    const UpdateItem item{weight.numel(),      rule,           weight.data_ptr(),
                          gradient.data_ptr(), address(first), address(second),
                          address(rounded)};
    if (weight.is_cpu()) {
      UpdateDispatch<HostUpdate>::run(form, item);
    } else {
      launches[form].push_back(item);
      gradients.push_back(gradient);
    }
  }
  for (const auto& [form, items] : launches) {
    const at::Device device = updates.front().weight.device();
    const DeviceTable table(items, device);
    at::Tensor scales;
    if (form.kind == UpdateRule::Kind::kAdam8bit)
      scales = at::empty({4 * table.tiles * (kTableTile / kMomentBlock)},
                         at::TensorOptions(at::kFloat).device(device));
    cuda::library().update(table, form, static_cast<float*>(address(scales)), device);
  }
}

}  // namespace zeroshard
