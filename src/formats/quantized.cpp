#include "formats/quantized.h"

#include <set>

#include "base/fail.h"
#include "formats/bitsandbytes.h"
#include "formats/scaled_codes.h"

namespace zeroshard {
namespace {

/// Whether the tensor is a matrix of fewer than 16 bits for each value, or of packed integers.
bool may_hold_codes(const StoredTensor& tensor) {
  return tensor.shape.size() >= 2 && tensor.dtype != at::kBool &&
         (tensor.element_bytes() == 1 || tensor.dtype == at::kInt);
}

/// The config, or the part of it for the language model, that has the `quantization_config`.
json::object* home_of_settings(json::object& config) {
  const json::value* own = config.if_contains("quantization_config");
  if (own != nullptr && own->is_object()) return &config;
  json::value* text = config.if_contains("text_config");
  return text != nullptr && text->is_object() ? home_of_settings(text->get_object()) : nullptr;
}

json::object settings_in(json::object config) {
  const json::object* home = home_of_settings(config);
  return home != nullptr ? home->at("quantization_config").get_object() : json::object();
}

/// "" if the model is not quantized.
std::string method_in(json::object settings) {
  if (settings.empty()) return "";
  // Early versions of transformers named no method, because bitsandbytes was the only one.
  if (settings["load_in_4bit"] == true || settings["load_in_8bit"] == true) return "bitsandbytes";
  const json::string* method = settings["quant_method"].if_string();
  return method != nullptr ? std::string(*method) : "an unnamed format";
}

bool has_scaled_codes(const std::string& method) {
  return method == "fp8" || method == "mxfp8" || method == "mxfp4" || method == "modelopt";
}

void refuse_codes(const StoredTensors& tensors, const std::string& method, const fs::path& folder) {
  const auto layer_of = [](const std::string& name) { return name.substr(0, name.rfind('.') + 1); };
  std::set<std::string> scaled_layers;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.name.find("scale", layer_of(tensor.name).size()) != std::string::npos)
      scaled_layers.insert(layer_of(tensor.name));
  }
  for (const StoredTensor& tensor : tensors) {
    if (!may_hold_codes(tensor)) continue;
    // Without a config, integers may be a buffer of the model's own. They are never converted, and
    // so do no harm.
    const bool is_scaled = scaled_layers.contains(layer_of(tensor.name));
    const bool is_harmless = method.empty() || method == "bitsandbytes"
                                 ? !is_scaled || !at::isFloatingType(tensor.dtype)
                                 : !is_scaled && has_scaled_codes(method);
    if (is_harmless) continue;
    fail(folder, " is quantized as ", method.empty() ? "FP8 with scales" : method, ": ",
         tensor.name, " holds ", tensor.dtype,
         " codes, which zeroshard cannot decode. Load the model's unquantized weights, and set "
         "zeroshard.quantize_frozen to keep them small.");
  }
}

}  // namespace

bool drop_decoded_format(json::object& config) {
  const std::string method = method_in(settings_in(config));
  if (method != "bitsandbytes" && !has_scaled_codes(method)) return false;
  while (json::object* home = home_of_settings(config)) home->erase("quantization_config");
  return true;
}

StoredTensors decode_weights(StoredTensors tensors, const fs::path& folder) {
  tensors = decode_bitsandbytes(std::move(tensors), folder);
  if (std::ranges::none_of(tensors, may_hold_codes)) return tensors;
  const fs::path config = folder / "config.json";
  const json::object settings =
      fs::exists(config) ? settings_in(read_relaxed_json(config)) : json::object();
  const std::string method = method_in(settings);
  if (method.empty() || has_scaled_codes(method))
    tensors = decode_scaled_codes(tensors, settings, folder);
  refuse_codes(tensors, method, folder);
  return tensors;
}

}  // namespace zeroshard
