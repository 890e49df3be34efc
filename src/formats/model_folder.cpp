#include "formats/model_folder.h"

#include <set>

#include <boost/format.hpp>
#include <c10/core/ScalarType.h>
#include <c10/util/ScopeExit.h>

#include "base/failure_of.h"
#include "base/folder_lock.h"
#include "base/notice.h"
#include "base/process.h"
#include "base/remove_tree.h"
#include "formats/hugging_face.h"
#include "formats/model_files.h"
#include "formats/peft.h"

namespace zeroshard {
namespace {

constexpr const char* kConfigFile = "config.json";

void set_dtype(json::object& config, const std::string& dtype) {
  config["dtype"] = dtype;
  if (config.contains("torch_dtype")) config["torch_dtype"] = dtype;
  for (auto& [key, value] : config) {
    if (value.is_object() && value.get_object().contains("model_type"))
      set_dtype(value.get_object(), dtype);
  }
}

/// Returns the name of the file that a reader opens first: the index, or the only file.
const char* write_weights(const fs::path& folder, const StoredTensors& tensors,
                          const TensorWriter& writer, int64_t max_file_bytes) {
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
  if (files.size() == 1) {
    writer.write_safetensors(folder / kSafetensorsFile, tensors);
    return kSafetensorsFile;
  }
  json::object map;
  for (size_t i = 0; i < files.size(); ++i) {
    const std::string name =
        text(boost::format("model-%05d-of-%05d.safetensors", std::locale::classic()) % (i + 1) %
             files.size());
    writer.write_safetensors(folder / name, files[i]);
    for (const StoredTensor& tensor : files[i]) map[tensor.name] = name;
  }
  const json::object totals{{"total_size", bytes}, {"total_parameters", elements}};
  replace_file(folder / kSafetensorsIndex,
               pretty_json(json::object{{"metadata", totals}, {"weight_map", map}}));
  return kSafetensorsIndex;
}

std::multiset<Shape> shapes_of(const StoredTensors& tensors) {
  std::multiset<Shape> shapes;
  for (const StoredTensor& tensor : tensors) shapes.insert(tensor.shape);
  return shapes;
}

/// Whether `folder` holds another model, and not an earlier state of `model`. A file that cannot be
/// read shows nothing.
bool holds_another_model(const fs::path& folder, const ModelFolder& model) {
  if (model.is_in_place) return false;
  bool differs = false;
  std::ignore = failure_of([&] {
    for (const Companion& file : model.companions) differs = differs || file.differs_in(folder);
    if (model.config.empty() || !fs::exists(folder / kConfigFile)) {
      differs = differs || shapes_of(read_model_folder(folder)) != shapes_of(model.tensors);
      return;
    }
    const json::object earlier = read_relaxed_json(folder / kConfigFile);
    const json::object config = parse_relaxed_json(model.config, "the model's config");
    for (const char* key :
         {"model_type", "vocab_size", "hidden_size", "num_hidden_layers", "n_embd", "n_layer"})
      differs = differs || (earlier.contains(key) && config.contains(key) &&
                            earlier.at(key) != config.at(key));
  });
  return differs;
}

void move_between(const fs::path& from, const fs::path& to, const fs::path& name) {
  fs::create_directories((to / name).parent_path());
  fs::rename(from / name, to / name);
}

/// Moves away the files that a reader would take for a part of `model`, although they are not.
void set_aside_stale_files(const fs::path& folder, const ModelFolder& model) {
  const bool is_another = holds_another_model(folder, model);
  std::vector<fs::path> stale;
  if (is_another) {
    for (const Companion& file : companion_files(folder)) stale.push_back(file.name);
    if (fs::exists(folder / kConfigFile)) stale.emplace_back(kConfigFile);
  }
  for (const auto& entry : fs::directory_iterator(folder)) {
    if ((!model.is_in_place && is_pickled_weights(entry)) ||
        (is_another && is_safetensors_weights(entry)))
      stale.push_back(entry.path().filename());
  }
  if (stale.empty()) return;
  fs::path aside;
  for (int number = 1; !fs::create_directory(aside = folder / text(".previous-model-", number));)
    ++number;
  for (const fs::path& name : stale) move_between(folder, aside, name);
  print_notice(folder, " held another model, which is being replaced. Its files ", listing(stale),
               " have been moved to ", aside, ".");
}

}  // namespace

void write_model_folder(const fs::path& folder, const ModelFolder& model,
                        const TensorWriter& writer, int64_t max_file_bytes) {
  if (fs::exists(folder / kAdapterConfigFile)) {
    fail(folder,
         " holds LoRA adapters, which transformers would add to the new weights. Choose "
         "another output, or delete ",
         kAdapterConfigFile, " there.");
  }
  // Each export counts as a job of its own. A training job may use the folder at the same time,
  // since its files are others.
  const FolderLock claim(folder, unique_name(), ".export.lock");
  // Write into a staging folder first, so that a failed write leaves an earlier model in `folder`
  // intact.
  const fs::path staging = folder / ".partial";
  remove_tree(staging);
  fs::create_directories(staging);
  const auto clean_up = c10::make_scope_exit([&] {
    std::error_code ignored;
    remove_tree(staging, ignored);
  });
  if (!model.config.empty()) {
    json::object parsed = parse_relaxed_json(model.config, "the model's config");
    if (writer.float_dtype)
      set_dtype(parsed, std::string(c10::getDtypeNames(*writer.float_dtype).first));
    replace_file(staging / kConfigFile, pretty_json(parsed));
  }
  for (const Companion& file : model.companions) file.copy_to(staging);
  const fs::path first_read = write_weights(staging, model.tensors, writer, max_file_bytes);

  // The earlier weights go before any new file comes, and the file that a reader opens first comes
  // last. After a crash, the folder then has one model or none.
  set_aside_stale_files(folder, model);
  for (const auto& entry : std::vector(fs::directory_iterator(folder), {})) {
    if (is_safetensors_weights(entry)) fs::remove(entry);
  }
  for (const auto& entry : std::vector(fs::recursive_directory_iterator(staging), {})) {
    const fs::path name = entry.path().lexically_relative(staging);
    if (entry.is_regular_file() && name != first_read) move_between(staging, folder, name);
  }
  fs::rename(staging / first_read, folder / first_read);
  sync_parent(folder / first_read);
  sync_parent(fs::canonical(folder));
}

}  // namespace zeroshard
