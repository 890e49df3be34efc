#include "formats/hugging_face.h"

#include <regex>
#include <set>

#include <boost/algorithm/string.hpp>

#include "base/fail.h"
#include "base/failure_of.h"
#include "base/json.h"
#include "formats/safetensors.h"
#include "formats/torch_file.h"

namespace zeroshard {
namespace {

StoredTensors read_indexed(const fs::path& index) {
  const json::object root = read_relaxed_json(index);
  const json::value* map = root.if_contains("weight_map");
  if (map == nullptr || !map->is_object()) fail(index, " has no \"weight_map\". Copy it again.");
  std::map<std::string, std::set<std::string>> by_file;
  for (const auto& [name, file] : map->get_object()) {
    const std::string file_name = file.is_string() ? std::string(file.get_string()) : "";
    check_file_name(file_name, text(index, ": the file of ", name));
    by_file[file_name].emplace(name);
  }
  StoredTensors all;
  for (auto& [file, names] : by_file) {
    if (file.ends_with(".json")) fail(index, " lists another index, ", file, ". Copy it again.");
    for (StoredTensor& tensor : read_weights_file(index.parent_path() / file)) {
      size_t listed = names.erase(tensor.name);
      for (const std::string& alias : tensor.aliases) listed += names.erase(alias);
      if (listed > 0) all.push_back(std::move(tensor));
    }
    if (!names.empty()) {
      fail(index, " places ", listing(names), " in ", file,
           ", which does not have them. Check that "
           "the files come from one model.");
    }
  }
  return all;
}

}  // namespace

StoredTensors read_weights_file(const fs::path& path) {
  if (path.extension() == ".json") return read_indexed(path);
  return boost::iequals(path.extension().string(), ".safetensors") ? read_safetensors(path)
                                                                   : read_torch_file(path);
}

std::optional<fs::path> find_weights(const fs::path& folder) {
  std::vector<std::string> names{kSafetensorsFile, kSafetensorsIndex, "pytorch_model.bin",
                                 "pytorch_model.bin.index.json"};
  json::object config;
  std::ignore = failure_of([&] { config = read_relaxed_json(folder / "config.json"); });
  if (const json::string* named = config["transformers_weights"].if_string()) {
    check_relative_path(std::string(*named),
                        text("\"transformers_weights\" in ", folder / "config.json"));
    names.emplace(names.begin(), *named);
  }
  for (const std::string& name : names) {
    if (fs::exists(folder / name)) return folder / name;
  }
  return std::nullopt;
}

StoredTensors read_model_folder(const fs::path& folder) {
  if (const auto file = find_weights(folder)) return read_weights_file(*file);
  if (fs::exists(folder / "adapter_config.json")) {
    fail(folder,
         " holds only LoRA adapters. Load their base model, and then give this folder to "
         "load_lora or to --adapter.");
  }
  fail(folder,
       " holds no weights: it has no checkpoint, model.safetensors or pytorch_model.bin, and "
       "no index of them. Check the path, or download the model again.");
}

bool names_torch_file(const fs::path& file) {
  const std::string suffix = boost::to_lower_copy(file.extension().string());
  return suffix == ".pt" || suffix == ".pth" || suffix == ".bin" || suffix == ".ckpt";
}

std::string weights_family(const std::string& file) {
  static const std::regex kPart(R"((.*)-\d{5}-of-\d{5}(\.\w+))");
  static const std::regex kIndex(R"((.*)(\.\w+)\.index(\..*)?\.json)");
  std::smatch match;
  if (std::regex_match(file, match, kPart)) return match.format("$1$2");
  return std::regex_match(file, match, kIndex) ? match.format("$1$3$2") : file;
}

}  // namespace zeroshard
