#include "checkpoint/source.h"

#include <set>

#include "base/fail.h"
#include "checkpoint/folder.h"
#include "formats/deepspeed.h"
#include "formats/hugging_face.h"

namespace zeroshard {

WeightSource WeightSource::open(const fs::path& given, const std::string& tag) {
  const fs::path path = locate_model(given);
  if (!fs::is_directory(path)) return {path, read_weights_file(path)};
  const auto found = find_checkpoint(path, tag);
  if (!found) return {path, read_model_folder(path)};
  if (!fs::exists(*found / Manifest::kFileName)) return {*found, read_deepspeed_checkpoint(*found)};
  const auto reader = std::make_shared<CheckpointReader>(*found);
  return {*found, reader->tensors(/*optimizer=*/false), reader};
}

std::string read_model_config(const fs::path& source) {
  const fs::path path = locate_model(source);
  if (!fs::is_directory(path)) return "";
  const auto found = find_checkpoint(path, "");
  if (found && fs::exists(*found / Manifest::kFileName)) return Manifest::read(*found).model_config;
  return fs::exists(path / "config.json") ? pretty_json(read_relaxed_json(path / "config.json"))
                                          : "";
}

std::vector<const StoredTensor*> match_tensors(const WeightSource& source,
                                               const std::vector<Wanted>& wanted,
                                               const LoadWeightsOptions& options,
                                               LoadReport& report) {
  std::map<std::string, const StoredTensor*> offered;
  for (const StoredTensor& tensor : source.tensors) {
    std::vector<std::string> names = tensor.aliases;
    names.push_back(tensor.name);
    for (const std::string& original : names) {
      const std::string name = options.rename ? options.rename(original) : original;
      if (!name.empty() && offered.emplace(name, &tensor).first->second != &tensor) {
        fail(source.path, " has two tensors that both stand for ", name, ". Drop or rename one.");
      }
    }
  }
  std::vector<const StoredTensor*> matches;
  std::vector<std::string> differences;
  std::set<const StoredTensor*> recognized;
  for (const auto& [names, shape] : wanted) {
    const StoredTensor* match = nullptr;
    for (const std::string& name : names) {
      const auto node = offered.extract(name);
      if (node.empty()) continue;
      recognized.insert(node.mapped());
      if (match == nullptr) match = node.mapped();
    }
    if (match == nullptr) {
      report.missing.push_back(names.front());
    } else if (match->shape != shape) {
      report.mismatched.push_back(names.front());
      differences.push_back(text(names.front(), " is ", at::IntArrayRef(match->shape),
                                 " there and ", at::IntArrayRef(shape), " in the model"));
      match = nullptr;
    }
    matches.push_back(match);
  }
  for (const auto& [name, tensor] : offered) {
    if (!recognized.contains(tensor)) report.unexpected.push_back(name);
  }

  if (!differences.empty() && !options.allow_mismatched) {
    fail(source.path, " does not fit the model: ", listing(differences),
         ". Build the model that was saved, or call zs::load_weights with allow_mismatched.");
  }
  const bool nothing_fits = recognized.empty() && !wanted.empty();
  if (nothing_fits || (!report.missing.empty() && !options.allow_missing) ||
      (!report.unexpected.empty() && !options.allow_unexpected)) {
    fail(source.path, " does not fit the model. Missing from it: [", listing(report.missing),
         "]. Not in the model: [", listing(report.unexpected),
         "]. Build the model that was saved, or "
         "call zs::load_weights with rename, allow_missing or allow_unexpected.");
  }
  return matches;
}

}  // namespace zeroshard
