#include "checkpoint/fine_tuning.h"

#include <charconv>

#include "base/fail.h"
#include "checkpoint/manifest.h"

namespace zeroshard {

FineTuning FineTuning::from_json(const json::value& value) {
  FineTuning tuning{.trained = json::value_to<std::vector<std::string>>(value.at("trained"))};
  for (const json::value& entry : value.at("base").as_array()) {
    BaseTensor tensor{
        .names = json::value_to<std::vector<std::string>>(entry.at("names")),
        .shape = json::value_to<Shape>(entry.at("shape")),
        .source = json::value_to<std::string>(entry.at("source")),
        .formula = entry.at(entry.as_object().contains("formula") ? "formula" : "stored_name"),
        .is_fp16 = entry.at("fp16").as_bool()};
    if (tensor.names.empty()) fail("a base tensor has no name");
    const json::string& digits = entry.at("checksum").as_string();
    std::from_chars(digits.begin(), digits.end(), tensor.checksum, 16);
    tuning.base.push_back(std::move(tensor));
  }
  for (const auto& [layer, entry] : value.at("adapters").as_object()) {
    tuning.adapters[layer] = {
        entry.at("rank").to_number<int64_t>(), entry.at("scale").to_number<double>(),
        entry.at("dropout").to_number<double>(), entry.at("transposed").as_bool(),
        entry.as_object().contains("read_directly")};
    if (!entry.as_object().contains("experts")) continue;
    tuning.adapters[layer].experts = entry.at("experts").to_number<int32_t>();
    tuning.adapters[layer].outer_wrappers = entry.at("outer_wrappers").to_number<uint8_t>();
  }
  if (const json::value* added = value.as_object().if_contains("added"))
    tuning.added = json::value_to<std::vector<std::string>>(*added);
  if (const json::value* quantization = value.as_object().if_contains("quantization"))
    tuning.quantization = quantization->as_string();
  return tuning;
}

json::object FineTuning::to_json() const {
  json::array tensors;
  for (const BaseTensor& tensor : base) {
    tensors.push_back({{"names", json::value_from(tensor.names)},
                       {"shape", json::value_from(tensor.shape)},
                       {"source", tensor.source},
                       {tensor.formula.is_string() ? "stored_name" : "formula", tensor.formula},
                       {"checksum", to_hex(tensor.checksum)},
                       {"fp16", tensor.is_fp16}});
  }
  json::object layers;
  for (const auto& [layer, each] : adapters) {
    layers[layer] = {{"rank", each.rank},
                     {"scale", each.scale},
                     {"dropout", each.dropout},
                     {"transposed", each.transposed}};
    if (each.is_read_directly) layers[layer].as_object()["read_directly"] = true;
    if (each.experts == 0) continue;
    layers[layer].as_object()["experts"] = each.experts;
    layers[layer].as_object()["outer_wrappers"] = each.outer_wrappers;
  }
  json::object root{
      {"base", tensors}, {"adapters", layers}, {"trained", json::value_from(trained)}};
  if (!added.empty()) root["added"] = json::value_from(added);
  if (!quantization.empty()) root["quantization"] = quantization;
  return root;
}

int FineTuning::version() const {
  if (empty()) return 1;
  const bool fits_version_2 =
      added.empty() && quantization.empty() &&
      std::ranges::all_of(base, [](const BaseTensor& each) { return each.formula.is_string(); }) &&
      std::ranges::none_of(adapters, [](const auto& each) {
        return each.second.is_read_directly || each.second.experts > 0;
      });
  return fits_version_2 ? 2 : 3;
}

}  // namespace zeroshard
