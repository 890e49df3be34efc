#include "formats/peft.h"

#include <cmath>
#include <ranges>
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
                               key == "trainable_token_indices" || key == "layer_replication" ||
                               key == "alora_invocation_tokens";
    // The other ways to initialize an adapter also rewrite the base weights.
    const bool changes_base = key == "init_lora_weights" && value.is_string() &&
                              value != "gaussian" && value != "eva" && value != "orthogonal";
    const bool is_other_method =
        key == "peft_type" && !boost::iequals(json::serialize(value), "\"lora\"");
    if ((names_variant && is_set(value) && key != "eva_config") || changes_base ||
        is_other_method) {
      fail(origin, ": \"", key, "\" is ", value,
           ", and zeroshard has only plain LoRA. Load these adapters with PEFT, in Python.");
    }
  }
}

double number_in(const json::value& value, std::string_view key) {
  if (!value.is_number())
    fail('"', key, "\" is ", value, ". Write a number there, without quotes.");
  return value.to_number<double>();
}

/// PEFT's patterns are regular expressions for the end of a layer's name, and the first one wins.
double alpha_of(const json::object& config, const std::string& layer) {
  if (const json::value* patterns = config.if_contains("alpha_pattern");
      patterns != nullptr && is_set(*patterns)) {
    if (!patterns->is_object())
      fail("\"alpha_pattern\" is ", *patterns, ". Write an object there.");
    for (const auto& [pattern, alpha] : patterns->get_object()) {
      if (std::regex_match(layer, std::regex(text(R"((.*\.)?()", pattern, ")"))))
        return number_in(alpha, text("alpha_pattern.", pattern));
    }
  }
  return config.contains("lora_alpha") ? number_in(config.at("lora_alpha"), "lora_alpha") : 8;
}

json::value number(double value) {
  return value == std::round(value) ? json::value(static_cast<int64_t>(value)) : json::value(value);
}

std::string parent_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

/// PEFT's name for a matrix of a stack's adapter, without its prefix.
std::string name_in_peft(const std::string& stack, const AdapterSettings& adapter,
                         const char* matrix) {
  std::string name = parent_of(stack);
  for (int64_t i = 0; i < adapter.outer_wrappers; ++i) name += ".base_layer";
  return name + matrix;
}

/// The stacks that "target_parameters" names, with only their sizes and wrappers filled in.
AdaptersByLayer targeted_stacks(const json::object& config, const PeftFolder::Stacks& stacks) {
  const json::value* listed = config.if_contains("target_parameters");
  if (listed == nullptr || !is_set(*listed)) return {};
  const auto targets = json::try_value_to<std::vector<std::string>>(*listed);
  if (!targets) fail("\"target_parameters\" is ", *listed, ". Write a list of names there.");
  AdaptersByLayer found;
  for (const std::string& target : *targets) {
    bool is_matched = false;
    for (const auto& [name, experts] : stacks) {
      if (!("." + name).ends_with("." + target)) continue;
      found[name].experts = experts;
      is_matched = true;
    }
    if (!is_matched) {
      fail("\"target_parameters\" has ", target,
           ", which is no stack of experts in this model. Load these adapters with PEFT.");
    }
  }
  count_wrappers(found, stacks);
  return found;
}

}  // namespace

void count_wrappers(AdaptersByLayer& adapters, const PeftFolder::Stacks& stacks) {
  std::map<std::string, int64_t> wrappers;
  for (const auto& [name, experts] : stacks | std::views::reverse) {
    if (adapters.contains(name)) adapters[name].outer_wrappers = wrappers[parent_of(name)]++;
  }
}

std::string PeftFolder::name_in_model(std::string saved) const {
  if (saved.starts_with(kPeftPrefix)) saved.erase(0, kPeftPrefix.size());
  if (stack_matrices.contains(saved)) return stack_matrices.at(saved);
  return boost::replace_all_copy(saved, ".base_layer.", ".");
}

PeftFolder PeftFolder::read(const fs::path& folder, const Stacks& stacks) {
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
        config.contains("lora_dropout") ? number_in(config.at("lora_dropout"), "lora_dropout") : 0;
    if (const json::value* whole = config.if_contains("modules_to_save");
        whole != nullptr && is_set(*whole)) {
      const auto names = json::try_value_to<std::vector<std::string>>(*whole);
      if (!names) fail("\"modules_to_save\" is ", *whole, ". Write a list of names there.");
      peft.whole_modules = *names;
    }
    AdaptersByLayer targeted = targeted_stacks(config, stacks);
    for (const auto& [stack, adapter] : targeted) {
      for (const char* matrix : {kLoraA, kLoraB})
        peft.stack_matrices[name_in_peft(stack, adapter, matrix)] =
            adapter.matrix_name(stack, matrix);
    }
    for (StoredTensor& tensor : peft.tensors) {
      tensor.name = peft.name_in_model(tensor.name);
      if (!tensor.name.ends_with(kLoraA + 1)) continue;
      if (tensor.shape.size() != 2 || tensor.numel() == 0) {
        fail(tensor.name, " has the shape [", listing(tensor.shape),
             "], so it is no linear layer's adapter, or was saved from empty shards");
      }
      const std::string layer =
          boost::erase_tail_copy(tensor.name, static_cast<int>(std::strlen(kLoraA)));
      AdapterSettings& adapter = peft.adapters[layer] = targeted[layer];
      adapter.rank = ceil_div(tensor.shape[0], std::max<int64_t>(adapter.experts, 1));
      const auto rank = static_cast<double>(adapter.rank);
      adapter.scale = alpha_of(config, layer) / (by_root ? std::sqrt(rank) : rank);
      adapter.dropout = dropout;
    }
  } catch (const std::exception& error) {
    fail("the adapters in ", folder, " cannot be loaded: ", error.what());
  }
  if (peft.adapters.empty())
    fail(peft.weights_file, " holds no adapter of a linear layer. Save the adapters again.");
  return peft;
}

ModelFolder adapter_folder(const AdaptersByLayer& adapters, const DerivedTensors& tensors,
                           const std::set<std::string>& whole_modules,
                           const std::string& base_model, bool is_language_model) {
  const auto alpha = [](const AdapterSettings& each) {
    return number(each.scale * static_cast<double>(each.rank));
  };
  const AdapterSettings& usual = adapters.begin()->second;
  json::array targets;
  json::array stacks;
  std::map<std::string, std::string> renamed;
  bool is_transposed = false;
  json::object ranks;
  json::object alphas;
  for (const auto& [layer, own] : adapters) {
    if (own.is_read_directly) {
      fail("the model reads the weight of ", layer,
           " without calling that layer, so its adapter would give other results in PEFT. Merge "
           "the adapters, or leave that layer out of the targets.");
    }
    (own.experts > 0 ? stacks : targets).emplace_back(layer);
    is_transposed = is_transposed || (own.transposed && own.experts == 0);
    for (const char* matrix : {kLoraA, kLoraB}) {
      if (own.experts > 0)
        renamed[own.matrix_name(layer, matrix)] = name_in_peft(layer, own, matrix);
    }
    if (own.rank != usual.rank) ranks[layer] = own.rank;
    if (alpha(own) != alpha(usual)) alphas[layer] = alpha(own);
  }
  json::object config{
      {"peft_type", "LORA"},
      {"task_type", is_language_model ? json::value("CAUSAL_LM") : json::value()},
      {"base_model_name_or_path", base_model.empty() ? json::value() : json::value(base_model)},
      {"r", usual.rank},
      {"lora_alpha", alpha(usual)},
      // PEFT has no dropout for stacks.
      {"lora_dropout", stacks.empty() ? usual.dropout : 0.0},
      {"fan_in_fan_out", is_transposed},
      {"target_modules", targets},
      {"rank_pattern", ranks},
      {"alpha_pattern", alphas},
      {"modules_to_save", whole_modules.empty() ? json::value() : json::value_from(whole_modules)}};
  if (!stacks.empty()) config["target_parameters"] = stacks;
  WeightsFile file{kAdapterWeightsFile};
  for (const DerivedTensor& tensor : tensors) {
    std::vector<std::string> names = tensor.aliases;
    names.push_back(tensor.name);
    for (std::string& name : names) {
      const size_t dot = std::min(name.rfind('.'), name.size());
      if (adapters.contains(name.substr(0, dot))) name.insert(dot, ".base_layer");
      if (renamed.contains(name)) name = renamed[name];
      file.tensors.push_back({text(kPeftPrefix, name), tensor.dtype, tensor.shape, tensor.formula});
    }
  }
  return {.weights = {file}, .files = {{kAdapterConfigFile, pretty_json(config)}}};
}

}  // namespace zeroshard
