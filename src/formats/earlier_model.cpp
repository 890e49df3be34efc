#include "formats/earlier_model.h"

#include "base/failure_of.h"
#include "base/notice.h"
#include "formats/hugging_face.h"
#include "formats/peft.h"
#include "formats/safetensors.h"

namespace zeroshard {
namespace {

// NOLINTNEXTLINE(cert-err58-cpp)
const fs::file_time_type kProgramStart = fs::file_time_type::clock::now();

/// The files that belong to the same sets of weights as the model's, with each index first.
std::vector<std::string> earlier_weights(const fs::path& folder, const ModelFolder& model,
                                         bool is_in_place) {
  std::set<fs::path> families;
  for (const WeightsFile& file : model.weights) families.insert(weights_family(file.name));
  if (families.contains(kSafetensorsFile) && !is_in_place) families.insert("pytorch_model.bin");
  std::vector<std::string> names;
  for (const fs::path& family : families) {
    std::error_code missing;
    for (const auto& entry : fs::directory_iterator(folder / family.parent_path(), missing)) {
      const fs::path name = family.parent_path() / entry.path().filename();
      if (weights_family(name) == family && !entry.is_directory()) names.push_back(name);
    }
  }
  std::ranges::stable_partition(names, [](const auto& name) { return name.ends_with(".json"); });
  return names;
}

/// A file that cannot be read shows nothing.
bool has_another_config(const fs::path& folder, const ModelFolder& model) {
  bool differs = false;
  std::ignore = failure_of([&] {
    const json::object earlier = read_relaxed_json(folder / kConfigFile);
    const json::object config = parse_relaxed_json(model.files.at(kConfigFile), kConfigFile);
    for (const char* key :
         {"model_type", "vocab_size", "hidden_size", "num_hidden_layers", "n_embd", "n_layer"})
      differs = differs || (earlier.contains(key) && config.contains(key) &&
                            earlier.at(key) != config.at(key));
  });
  return differs;
}

/// Whether this program has saved one of the files since those weights were written.
bool is_newly_saved(const fs::path& folder, const std::vector<std::string>& files,
                    const std::string& weights) {
  std::error_code missing;
  const auto since = std::max(kProgramStart, fs::last_write_time(folder / weights, missing));
  return std::ranges::any_of(
      files, [&](const std::string& name) { return fs::last_write_time(folder / name) > since; });
}

}  // namespace

EarlierModel::EarlierModel(const fs::path& folder, const ModelFolder& model, bool is_in_place)
    : arriving(model.files), leaving(earlier_weights(folder, model, is_in_place)) {
  if (fs::exists(folder / kAdapterConfigFile) && !model.files.contains(kAdapterConfigFile) &&
      weights_family(model.weights.at(0).name) == kSafetensorsFile) {
    fail(folder,
         " holds LoRA adapters, which transformers would add to the new weights. Choose "
         "another output, or delete ",
         kAdapterConfigFile, " there.");
  }
  const bool is_another = !leaving.empty() && has_another_config(folder, model);
  const bool is_foreign = std::ranges::any_of(leaving, [&](const std::string& name) {
    return !name.ends_with(".json") &&
           (!fs::is_regular_file(folder / name) || !is_own_safetensors(folder / name));
  });

  if (model.tokenizer) {
    std::vector<std::string> present = companion_names(folder);
    std::erase_if(present, [&](const std::string& name) {
      return name.ends_with(".py") || (name == "generation_config.json" && !is_another) ||
             model.files.contains(name);
    });
    const bool differs = std::ranges::any_of(*model.tokenizer, [&](const auto& file) {
      return !holds_bytes(folder / file.first, file.second);
    });
    const bool is_stale =
        !is_in_place && is_another && !is_newly_saved(folder, present, leaving.front());
    if (is_stale) leaving.insert(leaving.end(), present.begin(), present.end());
    if (is_stale || present.empty()) {
      arriving.insert(model.tokenizer->begin(), model.tokenizer->end());
    } else if (differs) {
      print_notice(folder,
                   " keeps its own tokenizer, which is not the one that the model came with.");
    }
  }

  std::erase_if(arriving, [&](const auto& file) {
    if (std::ranges::count(leaving, file.first) > 0) return false;
    // Weights that are set aside take their config with them.
    if (holds_bytes(folder / file.first, file.second) && !(is_foreign && file.first == kConfigFile))
      return true;
    if (fs::exists(fs::symlink_status(folder / file.first))) leaving.push_back(file.first);
    return false;
  });
  if (!is_another && !is_foreign) return;
  for (int number = 1; fs::exists(folder / (archive = text(".previous-model-", number)));) ++number;
}

}  // namespace zeroshard
