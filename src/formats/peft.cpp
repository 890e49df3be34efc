#include "formats/peft.h"

#include <cmath>
#include <regex>

#include <boost/algorithm/string.hpp>

#include "base/fail.h"
#include "formats/hugging_face.h"
#include "formats/model_files.h"

namespace zeroshard {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";

bool is_set(const json::value& value) {
  return !value.is_null() && value != false && value != json::object() && value != json::array();
}

void refuse_variants(const json::object& config, const fs::path& origin) {
  for (const auto& [key, value] : config) {
    const bool names_variant = key.ends_with("_config") || key == "use_dora" ||
                               key == "lora_bias" || key == "use_qalora" || key == "use_bdlora" ||
                               key == "target_parameters" || key == "trainable_token_indices" ||
                               key == "layer_replication" || key == "alora_invocation_tokens";
    // The other ways to initialize an adapter also rewrite the base weights.
    const bool changes_base = key == "init_lora_weights" && value.is_string() &&
                              value != "gaussian" && value != "eva" && value != "orthogonal";
    const bool is_other_method =
        key == "peft_type" && !boost::iequals(std::string_view(value.as_string()), "lora");
    if ((names_variant && is_set(value) && key != "eva_config") || changes_base ||
        is_other_method) {
      fail(origin, ": \"", key, "\" is ", value,
           ", and zeroshard has only plain LoRA. Load these adapters with PEFT, in Python.");
    }
  }
}

/// PEFT's patterns are regular expressions for the end of a layer's name, and the first one wins.
double alpha_of(const json::object& config, const std::string& layer) {
  if (const json::value* patterns = config.if_contains("alpha_pattern");
      patterns != nullptr && is_set(*patterns)) {
    for (const auto& [pattern, alpha] : patterns->as_object()) {
      if (std::regex_match(layer, std::regex(text(R"((.*\.)?()", pattern, ")"))))
        return alpha.to_number<double>();
    }
  }
  return config.contains("lora_alpha") ? config.at("lora_alpha").to_number<double>() : 8;
}

json::value number(double value) {
  return value == std::round(value) ? json::value(static_cast<int64_t>(value)) : json::value(value);
}

}  // namespace

std::string name_in_model(std::string saved) {
  if (saved.starts_with(kPeftPrefix)) saved.erase(0, kPeftPrefix.size());
  return boost::replace_all_copy(saved, ".base_layer.", ".");
}

PeftFolder PeftFolder::read(const fs::path& folder) {
  const fs::path origin = folder / kAdapterConfigFile;
  const json::object config = read_relaxed_json(origin);
  const bool is_pickled =
      !fs::exists(folder / kAdapterWeightsFile) && fs::exists(folder / "adapter_model.bin");
  PeftFolder peft{.weights_file =
                      folder / (is_pickled ? "adapter_model.bin" : kAdapterWeightsFile)};
  peft.tensors = read_weights_file(peft.weights_file);
  try {
    refuse_variants(config, origin);
    const bool by_root = config.contains("use_rslora") && is_set(config.at("use_rslora"));
    const double dropout =
        config.contains("lora_dropout") ? config.at("lora_dropout").to_number<double>() : 0;
    for (StoredTensor& tensor : peft.tensors) {
      tensor.name = name_in_model(tensor.name);
      if (!tensor.name.ends_with(kLoraA)) continue;
      if (tensor.shape.size() != 2 || tensor.numel() == 0) {
        fail(tensor.name, " has the shape [", listing(tensor.shape),
             "], so it is no linear layer's adapter, or was saved from empty shards");
      }
      const std::string layer =
          boost::erase_tail_copy(tensor.name, static_cast<int>(std::strlen(kLoraA)));
      const auto rank = static_cast<double>(tensor.shape[0]);
      peft.adapters[layer] = {
          tensor.shape[0], alpha_of(config, layer) / (by_root ? std::sqrt(rank) : rank), dropout};
    }
  } catch (const std::exception& error) {
    fail("the adapters in ", folder, " cannot be loaded: ", error.what());
  }
  if (peft.adapters.empty())
    fail(peft.weights_file, " holds no adapter of a linear layer. Save the adapters again.");
  return peft;
}

StoredTensors PeftFolder::stored_tensors() const {
  StoredTensors renamed = tensors;
  for (StoredTensor& tensor : renamed) {
    tensor.name = text(kPeftPrefix, tensor.name);
    tensor.aliases.clear();
  }
  return renamed;
}

void PeftFolder::write(const fs::path& folder, const TensorWriter& writer) const {
  if (fs::exists(folder) && !weight_files_in(folder).empty()) {
    fail(folder, " holds a whole model, and transformers would mistake it for the base of these ",
         "adapters. Choose another output, or merge the adapters.");
  }
  const auto alpha = [](const AdapterSettings& each) {
    return number(each.scale * static_cast<double>(each.rank));
  };
  const AdapterSettings& usual = adapters.begin()->second;
  json::array targets;
  json::object ranks;
  json::object alphas;
  for (const auto& [layer, own] : adapters) {
    targets.emplace_back(layer);
    if (own.rank != usual.rank) ranks[layer] = own.rank;
    if (alpha(own) != alpha(usual)) alphas[layer] = alpha(own);
  }
  const json::object config{
      {"peft_type", "LORA"},
      {"task_type", is_language_model ? json::value("CAUSAL_LM") : json::value()},
      {"base_model_name_or_path", base_model.empty() ? json::value() : json::value(base_model)},
      {"r", usual.rank},
      {"lora_alpha", alpha(usual)},
      {"lora_dropout", usual.dropout},
      {"fan_in_fan_out", usual.transposed},
      {"target_modules", targets},
      {"rank_pattern", ranks},
      {"alpha_pattern", alphas},
      {"modules_to_save", whole_modules.empty() ? json::value() : json::value_from(whole_modules)}};
  fs::create_directories(folder);
  for (const Companion& file : companions) file.copy_to(folder);
  // An earlier config must never describe the new weights, even after a crash between the two.
  const fs::path partial = folder / text(".", kAdapterWeightsFile);
  writer.write_safetensors(partial, stored_tensors());
  fs::remove(folder / kAdapterConfigFile);
  fs::rename(partial, folder / kAdapterWeightsFile);
  replace_file(folder / kAdapterConfigFile, pretty_json(config));
}

}  // namespace zeroshard
