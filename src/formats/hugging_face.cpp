#include "formats/hugging_face.h"

#include <cstdlib>
#include <regex>
#include <set>

#include <boost/algorithm/string.hpp>
#include <boost/format.hpp>
#include <c10/core/ScalarType.h>
#include <c10/util/ScopeExit.h>

#include "base/fail.h"
#include "base/process.h"
#include "base/remove_tree.h"
#include "formats/safetensors.h"
#include "formats/torch_file.h"

namespace zeroshard {
namespace {

constexpr const char* kSingle = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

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

void set_dtype(json::object& config, const std::string& dtype) {
  config["dtype"] = dtype;
  if (config.contains("torch_dtype")) config["torch_dtype"] = dtype;
  for (auto& [key, value] : config) {
    if (value.is_object() && value.get_object().contains("model_type"))
      set_dtype(value.get_object(), dtype);
  }
}

fs::path hub_cache() {
  for (const auto& [name, below] : {std::pair{"HF_HUB_CACHE", ""},
                                    {"HF_HOME", "hub"},
                                    {"XDG_CACHE_HOME", "huggingface/hub"},
                                    {"HOME", ".cache/huggingface/hub"}}) {
    if (const auto value = variable(name)) return fs::path(*value) / below;
  }
  return {};
}

}  // namespace

StoredTensors read_weights_file(const fs::path& path) {
  return boost::iequals(path.extension().string(), ".safetensors") ? read_safetensors(path)
                                                                   : read_torch_file(path);
}

StoredTensors read_model_folder(const fs::path& folder) {
  for (const std::string name :
       {kSingle, kIndex, "pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (!fs::exists(folder / name)) continue;
    return name.ends_with(".json") ? read_indexed(folder / name) : read_weights_file(folder / name);
  }
  fail(folder,
       " holds no weights: it has no checkpoint, model.safetensors or pytorch_model.bin, and "
       "no index of them. Check the path, or download the model again.");
}

void write_model_folder(const fs::path& folder, const StoredTensors& tensors,
                        std::string_view config, const TensorWriter& writer,
                        int64_t max_file_bytes) {
  std::vector<StoredTensors> files(1);
  int64_t in_file = 0;
  int64_t bytes = 0;
  int64_t elements = 0;
  for (const StoredTensor& tensor : tensors) {
    const int64_t size = writer.bytes_of(tensor);
    if (in_file > 0 && in_file + size > max_file_bytes) {
      files.emplace_back();
      in_file = 0;
    }
    files.back().push_back(tensor);
    in_file += size;
    bytes += size;
    elements += tensor.numel();
  }
  // Write into a staging folder first, so that a failed write leaves an earlier model in `folder`
  // intact.
  const fs::path staging = folder / ".partial";
  remove_tree(staging);
  fs::create_directories(staging);
  const auto clean_up = c10::make_scope_exit([&] {
    std::error_code ignored;
    remove_tree(staging, ignored);
  });
  json::object map;
  for (size_t i = 0; i < files.size(); ++i) {
    const std::string name =
        files.size() == 1
            ? kSingle
            : text(boost::format("model-%05d-of-%05d.safetensors", std::locale::classic()) %
                   (i + 1) % files.size());
    writer.write_safetensors(staging / name, files[i]);
    for (const StoredTensor& tensor : files[i]) map[tensor.name] = name;
  }
  if (files.size() > 1) {
    const json::object totals{{"total_size", bytes}, {"total_parameters", elements}};
    replace_file(staging / kIndex,
                 pretty_json(json::object{{"metadata", totals}, {"weight_map", map}}));
  }
  if (!config.empty()) {
    json::object parsed = parse_relaxed_json(config, "the model's config");
    if (writer.float_dtype)
      set_dtype(parsed, std::string(c10::getDtypeNames(*writer.float_dtype).first));
    replace_file(staging / "config.json", pretty_json(parsed));
  }

  // Delete the weight files that the new files will not overwrite. If an earlier save used another
  // number of files, a reader could otherwise load the old weights instead of the new ones.
  const std::regex weights(R"(model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?)");
  for (const auto& entry : std::vector(fs::directory_iterator(folder), {})) {
    const fs::path name = entry.path().filename();
    if (std::regex_match(name.string(), weights) && !fs::exists(staging / name)) fs::remove(entry);
  }
  for (const auto& entry : std::vector(fs::directory_iterator(staging), {})) {
    fs::rename(entry, folder / entry.path().filename());
  }
}

fs::path locate_model(const fs::path& source) {
  if (fs::exists(source)) return source;
  const fs::path entry =
      hub_cache() / ("models--" + boost::replace_all_copy(source.string(), "/", "--"));
  if (source.is_absolute() || !fs::exists(entry / "refs/main")) {
    fail(source, " is neither a file, a folder nor a model in the Hugging Face cache at ",
         hub_cache(), ". Check the path, or download the model with `hf download`.");
  }
  const std::string commit = boost::trim_copy(read_file(entry / "refs/main", 1024));
  check_file_name(commit, text("the revision in ", entry / "refs/main"));
  return entry / "snapshots" / commit;
}

}  // namespace zeroshard
