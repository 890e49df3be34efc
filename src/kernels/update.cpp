#include "kernels/update.h"

#include <map>

#include <ATen/Parallel.h>

#include "kernels/cuda.h"
#include "kernels/device_table.h"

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
    cuda::library().update(DeviceTable(items, device), form, device);
  }
}

}  // namespace zeroshard
