#include "formats/model_folder.h"

#include <boost/format.hpp>

#include "base/fail.h"
#include "formats/hugging_face.h"

namespace zeroshard {
namespace {

void set_dtype(json::object& config, const std::string& dtype) {
  config["dtype"] = dtype;
  if (config.contains("torch_dtype")) config["torch_dtype"] = dtype;
  for (auto& [key, value] : config) {
    if (value.is_object() && value.get_object().contains("model_type"))
      set_dtype(value.get_object(), dtype);
  }
}

}  // namespace

std::vector<WeightsFile> ModelFolder::weights_from_json(const json::value& list) {
  std::vector<WeightsFile> weights;
  for (const json::value& file : list.as_array()) {
    weights.push_back({std::string(file.at("name").as_string()),
                       DerivedTensor::from_json(file.at("tensors")),
                       json::value_to<std::map<std::string, std::string>>(file.at("metadata"))});
  }
  return weights;
}

DerivedTensors ModelFolder::tensors() const {
  DerivedTensors all;
  for (const WeightsFile& file : weights) std::ranges::copy(file.tensors, std::back_inserter(all));
  return all;
}

void ModelFolder::divide(int64_t max_file_bytes) {
  const DerivedTensors all = tensors();
  const fs::path family = weights_family(weights.at(0).name);
  const WeightsFile empty{family, {}, weights.front().metadata};
  weights.assign(1, empty);
  int64_t in_file = 0;
  int64_t bytes = 0;
  int64_t elements = 0;
  for (const DerivedTensor& tensor : all) {
    if (in_file > 0 && in_file + tensor.bytes() > max_file_bytes) {
      weights.push_back(empty);
      in_file = 0;
    }
    weights.back().tensors.push_back(tensor);
    in_file += tensor.bytes();
    bytes += tensor.bytes();
    elements += element_count(tensor.shape);
  }
  const std::string index = family.string() + ".index.json";
  files.erase(index);
  if (weights.size() == 1) return;
  json::object map;
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i].name =
        text(boost::format("%s-%05d-of-%05d%s", std::locale::classic()) % family.stem().string() %
             (i + 1) % weights.size() % family.extension().string());
    for (const DerivedTensor& tensor : weights[i].tensors) map[tensor.name] = weights[i].name;
  }
  const json::object totals{{"total_size", bytes}, {"total_parameters", elements}};
  files[index] = pretty_json(json::object{{"metadata", totals}, {"weight_map", map}});
}

void ModelFolder::set_config(const std::string& config, std::optional<at::ScalarType> dtype) {
  json::object parsed = parse_relaxed_json(config, "the model's config");
  // This key names the file that the weights were loaded from.
  parsed.erase("transformers_weights");
  if (dtype && !parsed.contains("_diffusers_version"))
    set_dtype(parsed, std::string(c10::getDtypeNames(*dtype).first));
  files[kConfigFile] = pretty_json(parsed);
}

void ModelFolder::inherit(const Files& companions) {
  const bool has_tokenizer = tokenizer && !tokenizer->empty();
  if (!tokenizer) tokenizer.emplace();
  for (const auto& [name, bytes] : companions) {
    if (name == "generation_config.json" || name.ends_with(".py")) {
      files.emplace(name, bytes);
    } else if (!has_tokenizer) {
      tokenizer->emplace(name, bytes);
    }
  }
}

at::ScalarType dtype_in_config(const std::string& config) {
  json::object root = parse_relaxed_json(config.empty() ? "{}" : config, "the model's config");
  const json::value name = root["dtype"].is_null() ? root["torch_dtype"] : root.at("dtype");
  // transformers takes a config that names no dtype for one of fp32 weights.
  if (name.is_null() || name == "float32") return at::kFloat;
  if (name == "bfloat16") return at::kBFloat16;
  if (name == "float64") return at::kDouble;
  if (name != "float16")
    fail("the model's config has the dtype ", name, ". Name the dtype to write.");
  return at::kHalf;
}

}  // namespace zeroshard
