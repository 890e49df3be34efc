#include "checkpoint/fine_tuning.h"

#include <charconv>

#include "base/fail.h"
#include "checkpoint/manifest.h"

namespace zeroshard {

FineTuning FineTuning::from_json(const json::value& value) {
  FineTuning tuning{.trained = json::value_to<std::vector<std::string>>(value.at("trained"))};
  for (const json::value& entry : value.at("base").as_array()) {
    BaseTensor tensor{.names = json::value_to<std::vector<std::string>>(entry.at("names")),
                      .shape = json::value_to<Shape>(entry.at("shape")),
                      .source = json::value_to<std::string>(entry.at("source")),
                      .stored_name = json::value_to<std::string>(entry.at("stored_name")),
                      .is_fp16 = entry.at("fp16").as_bool()};
    if (tensor.names.empty()) fail("a base tensor has no name");
    const json::string& digits = entry.at("checksum").as_string();
    std::from_chars(digits.begin(), digits.end(), tensor.checksum, 16);
    tuning.base.push_back(std::move(tensor));
  }
  for (const auto& [layer, entry] : value.at("adapters").as_object()) {
    tuning.adapters[layer] = {
        entry.at("rank").to_number<int64_t>(), entry.at("scale").to_number<double>(),
        entry.at("dropout").to_number<double>(), entry.at("transposed").as_bool()};
  }
  return tuning;
}

json::object FineTuning::to_json() const {
  json::array tensors;
  for (const BaseTensor& tensor : base) {
    tensors.push_back({{"names", json::value_from(tensor.names)},
                       {"shape", json::value_from(tensor.shape)},
                       {"source", tensor.source},
                       {"stored_name", tensor.stored_name},
                       {"checksum", to_hex(tensor.checksum)},
                       {"fp16", tensor.is_fp16}});
  }
  json::object layers;
  for (const auto& [layer, each] : adapters) {
    layers[layer] = {{"rank", each.rank},
                     {"scale", each.scale},
                     {"dropout", each.dropout},
                     {"transposed", each.transposed}};
  }
  return {{"base", tensors}, {"adapters", layers}, {"trained", json::value_from(trained)}};
}

}  // namespace zeroshard
