#include "formats/quantized.h"

#include <set>

#include "base/fail.h"
#include "formats/bitsandbytes.h"

namespace zeroshard {
namespace {

/// Whether the tensor is a matrix of fewer than 16 bits for each value, or of packed integers.
bool may_hold_codes(const StoredTensor& tensor) {
  return tensor.shape.size() >= 2 && tensor.dtype != at::kBool &&
         (tensor.element_bytes() == 1 || tensor.dtype == at::kInt);
}

void refuse_codes(const StoredTensors& tensors, const fs::path& folder) {
  if (std::ranges::none_of(tensors, may_hold_codes)) return;
  const fs::path config = folder / "config.json";
  const std::string method =
      fs::exists(config) ? quantization_method(read_relaxed_json(config)) : "";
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
    const bool is_scaled_fp8 =
        at::isFloatingType(tensor.dtype) && scaled_layers.contains(layer_of(tensor.name));
    if (!is_scaled_fp8 && (method.empty() || method == "bitsandbytes")) continue;
    fail(folder, " is quantized as ", method.empty() ? "FP8 with scales" : method, ": ",
         tensor.name, " holds ", tensor.dtype,
         " codes, which zeroshard cannot decode. Load the model's unquantized weights, and set "
         "zeroshard.quantize_frozen to keep them small.");
  }
}

}  // namespace

std::string quantization_method(const json::object& config) {
  const json::value* section = config.if_contains("quantization_config");
  if (section == nullptr || !section->is_object()) return "";
  json::object settings = section->get_object();
  // Early versions of transformers named no method, because bitsandbytes was the only one.
  if (settings["load_in_4bit"] == true || settings["load_in_8bit"] == true) return "bitsandbytes";
  const json::string* method = settings["quant_method"].if_string();
  return method != nullptr ? std::string(*method) : "an unnamed format";
}

StoredTensors decode_weights(StoredTensors tensors, const fs::path& folder) {
  tensors = decode_bitsandbytes(std::move(tensors), folder);
  refuse_codes(tensors, folder);
  return tensors;
}

}  // namespace zeroshard
