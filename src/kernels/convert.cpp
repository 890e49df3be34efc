#include "kernels/convert.h"

#include <map>

#include "kernels/cuda.h"
#include "kernels/device_table.h"

namespace zeroshard {
namespace {

void convert_on_host(const Conversion& conversion, int64_t given, double scale) {
  const auto& [to, from, adds] = conversion;
  if (!adds && given < to.numel()) to.slice(0, given).zero_();
  if (given == 0) return;
  const at::Tensor target = given < to.numel() ? to.slice(0, 0, given) : to;
  // Scale in fp32, where the product is exact.
  const at::Tensor values =
      scale == 1 ? from : from.to(c10::promoteTypes(from.scalar_type(), at::kFloat)).mul(scale);
  adds ? target.add_(values) : target.copy_(values);
}

}  // namespace

void convert_all(const std::vector<Conversion>& conversions, double scale) {
  std::map<std::pair<at::ScalarType, at::ScalarType>, std::vector<ConversionItem>> launches;
  for (const Conversion& conversion : conversions) {
    const auto& [to, from, adds] = conversion;
    const int64_t given = from.defined() ? from.numel() : 0;
    if (to.is_cpu()) {
      convert_on_host(conversion, given, scale);
    } else if (to.numel() > 0) {
      launches[{(given > 0 ? from : to).scalar_type(), to.scalar_type()}].push_back(
          {to.numel(), given, given > 0 ? from.const_data_ptr() : nullptr, to.data_ptr(), adds});
    }
  }
  for (const auto& [dtypes, items] : launches) {
    const at::Device device = conversions.front().to.device();
    cuda::library().convert(DeviceTable(items, device), dtypes.first, dtypes.second,
                            static_cast<float>(scale), device);
  }
}

}  // namespace zeroshard
