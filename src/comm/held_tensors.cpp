#include "comm/held_tensors.h"

#include <ATen/ATen.h>

#include "base/json.h"
#include "base/ranges.h"

namespace zeroshard {

std::vector<HeldTensor> list_on_all_ranks(
    const std::vector<std::pair<std::string, at::Tensor>>& own, Group& ranks,
    const std::string& label) {
  json::array described;
  for (const auto& [name, values] : own) {
    described.push_back({{"name", name},
                         {"dtype", static_cast<int>(values.scalar_type())},
                         {"shape", json::value_from(values.sizes().vec())}});
  }
  std::vector<HeldTensor> all;
  const std::vector<std::string> lists = ranks.all_gather_object(json::serialize(described), label);
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const json::value list = json::parse(lists[rank]);
    for (size_t i = 0; const json::value& entry : list.as_array()) {
      const auto dtype = static_cast<at::ScalarType>(entry.at("dtype").to_number<int>());
      all.push_back({std::string(entry.at("name").as_string()),
                     rank == ranks.rank() ? own[i++].second.contiguous()
                                          : at::empty(json::value_to<Shape>(entry.at("shape")),
                                                      at::TensorOptions(dtype).device(at::kMeta)),
                     rank});
    }
  }
  return all;
}

}  // namespace zeroshard
