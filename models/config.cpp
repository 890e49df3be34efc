#include <boost/algorithm/string.hpp>

#include "base/fail.h"
#include "base/file.h"
#include "fields.h"

namespace zeroshard::models {
namespace {

using Preset = std::pair<std::string_view, json::object>;

json::object gpt2(int layers, int width, int heads, int positions = 1024, int vocabulary = 50257) {
  const bool bytes = vocabulary == 256;
  const double dropout = bytes ? 0.0 : 0.1;
  const json::value end = bytes ? json::value() : json::value(vocabulary - 1);
  return {{"model_type", "gpt2"},  {"n_layer", layers},        {"n_embd", width},
          {"n_head", heads},       {"n_positions", positions}, {"vocab_size", vocabulary},
          {"attn_pdrop", dropout}, {"embd_pdrop", dropout},    {"resid_pdrop", dropout},
          {"bos_token_id", end},   {"eos_token_id", end}};
}

json::object llama(int layers, int width, int inner, int heads, int key_heads, int vocabulary,
                   int positions) {
  return {{"model_type", "llama"},        {"num_hidden_layers", layers},
          {"hidden_size", width},         {"intermediate_size", inner},
          {"num_attention_heads", heads}, {"num_key_value_heads", key_heads},
          {"vocab_size", vocabulary},     {"max_position_embeddings", positions},
          {"rms_norm_eps", 1e-5}};
}

json::object llama3(int layers, int width, int inner, int heads, bool small = false) {
  json::object config = llama(layers, width, inner, heads, 8, 128256, 131072);
  config["tie_word_embeddings"] = small;
  config["rope_theta"] = 500000.0;
  config["rope_scaling"] = {{"rope_type", "llama3"},
                            {"factor", small ? 32.0 : 8.0},
                            {"low_freq_factor", 1.0},
                            {"high_freq_factor", 4.0},
                            {"original_max_position_embeddings", 8192}};
  return config;
}

json::object vit(int layers, int width, int heads, int image = 224, int patch = 16) {
  return {{"model_type", "vit"},          {"num_hidden_layers", layers},    {"hidden_size", width},
          {"num_attention_heads", heads}, {"intermediate_size", 4 * width}, {"image_size", image},
          {"patch_size", patch}};
}

json::object captioner(json::object encoder, json::object decoder, int start) {
  decoder["add_cross_attention"] = true;
  return {{"model_type", "vision-encoder-decoder"},
          {"encoder", std::move(encoder)},
          {"decoder", std::move(decoder)},
          {"decoder_start_token_id", start},
          {"pad_token_id", start}};
}

std::vector<Preset> presets() {
  return {{"gpt2-tiny", gpt2(2, 128, 8, 256, 256)},
          {"gpt2", gpt2(12, 768, 12)},
          {"gpt2-medium", gpt2(24, 1024, 16)},
          {"gpt2-large", gpt2(36, 1280, 20)},
          {"gpt2-xl", gpt2(48, 1600, 25)},
          {"llama-tiny", llama(2, 128, 352, 8, 4, 256, 256)},
          {"llama-1.1b", llama(22, 2048, 5632, 32, 4, 32000, 2048)},
          {"llama-1b", llama3(16, 2048, 8192, 32, true)},
          {"llama-3b", llama3(28, 3072, 8192, 24, true)},
          {"llama-8b", llama3(32, 4096, 14336, 32)},
          {"llama-70b", llama3(80, 8192, 28672, 64)},
          {"llama-405b", llama3(126, 16384, 53248, 128)},
          {"vit-tiny", vit(2, 64, 4, 32, 8)},
          {"vit-base", vit(12, 768, 12)},
          {"vit-large", vit(24, 1024, 16)},
          {"vit-gpt2-tiny", captioner(vit(2, 64, 4, 32, 8), gpt2(2, 64, 4, 64, 256), 0)},
          {"vit-gpt2", captioner(vit(12, 768, 12), gpt2(12, 768, 12), 50256)}};
}

// Converts the top-level keys to lower case. Hugging Face's keys are all in lower case, so a key
// with capitals would otherwise be silently ignored.
json::object with_lower_keys(const json::object& object, const std::string& origin) {
  json::object lower;
  for (const auto& [key, value] : object) {
    if (!lower.emplace(boost::to_lower_copy(std::string(key)), value).second) {
      fail(origin, ": the key \"", key, "\" is given twice, in different letter case. Remove one.");
    }
  }
  return lower;
}

}  // namespace

ModelConfig ModelConfig::from_json(std::string_view text, std::string origin) {
  std::string clean = json::serialize(with_lower_keys(parse_relaxed_json(text, origin), origin));
  return {std::move(clean), std::move(origin)};
}

ModelConfig ModelConfig::from_file(const fs::path& source) {
  if (fs::is_regular_file(source))
    return from_json(json::serialize(read_relaxed_json(source)), source.string());
  const std::string found = read_model_config(source);
  if (found.empty()) {
    fail(source,
         " has no config.json. Add the model's, or save it with SaveOptions::model_config.");
  }
  return from_json(found, (source / "config.json").string());
}

ModelConfig ModelConfig::preset(std::string_view name) {
  for (const auto& [known, config] : presets()) {
    if (boost::iequals(known, name)) return {json::serialize(config), text("the preset ", known)};
  }
  fail("there is no preset named '", name, "'. Use one of: ", listing(preset_names(), SIZE_MAX),
       ".");
}

std::vector<std::string> ModelConfig::preset_names() {
  std::vector<std::string> names;
  for (const auto& [name, config] : presets()) names.emplace_back(name);
  return names;
}

ModelConfig ModelConfig::with(std::string_view changes) const {
  constexpr const char* kOrigin = "the changes to the model's config";
  json::object root = Fields(*this).root;
  for (const auto& [key, value] : with_lower_keys(parse_relaxed_json(changes, kOrigin), kOrigin))
    root[key] = value;
  return {json::serialize(root), origin_};
}

}  // namespace zeroshard::models
