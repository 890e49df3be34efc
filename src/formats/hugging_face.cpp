#include "formats/hugging_face.h"

#include <regex>
#include <set>

#include <boost/algorithm/string.hpp>

#include "base/fail.h"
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
  return boost::iequals(path.extension().string(), ".safetensors") ? read_safetensors(path)
                                                                   : read_torch_file(path);
}

StoredTensors read_model_folder(const fs::path& folder) {
  for (const std::string name :
       {kSafetensorsFile, kSafetensorsIndex, "pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (!fs::exists(folder / name)) continue;
    return name.ends_with(".json") ? read_indexed(folder / name) : read_weights_file(folder / name);
  }
  if (fs::exists(folder / "adapter_config.json")) {
    fail(folder,
         " holds only LoRA adapters. Load their base model, and then give this folder to "
         "zs::load_lora or to --adapter.");
  }
  fail(folder,
       " holds no weights: it has no checkpoint, model.safetensors or pytorch_model.bin, and "
       "no index of them. Check the path, or download the model again.");
}

bool is_safetensors_weights(const fs::path& file) {
  static const std::regex kName(R"(model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?)");
  return std::regex_match(file.filename().string(), kName);
}

bool is_pickled_weights(const fs::path& file) {
  static const std::regex kName(R"(pytorch_model(-\d{5}-of-\d{5})?\.bin(\.index\.json)?)");
  return std::regex_match(file.filename().string(), kName);
}

std::vector<fs::path> weight_files_in(const fs::path& folder) {
  const bool has_safetensors =
      fs::exists(folder / kSafetensorsFile) || fs::exists(folder / kSafetensorsIndex);
  std::vector<fs::path> files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (has_safetensors ? is_safetensors_weights(entry) : is_pickled_weights(entry))
      files.push_back(entry);
  }
  return files;
}

}  // namespace zeroshard
