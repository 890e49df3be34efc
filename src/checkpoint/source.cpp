#include "checkpoint/source.h"

#include <set>

#include <ATen/ATen.h>

#include "base/fail.h"
#include "checkpoint/folder.h"
#include "checkpoint/record.h"
#include "formats/deepspeed.h"
#include "formats/hugging_face.h"
#include "formats/model_files.h"
#include "formats/quantized.h"

namespace zeroshard {
namespace {

bool have_same_values(const StoredTensor& first, const StoredTensor& second) {
  if (first.shape != second.shape) return false;
  constexpr int64_t kPieceElements = int64_t{1} << 20;
  for (int64_t start = 0; start < first.numel(); start += kPieceElements) {
    const at::Tensor pieces = at::empty({2, std::min(kPieceElements, first.numel() - start)},
                                        at::promote_types(first.dtype, second.dtype));
    first.read_into(pieces[0], start);
    second.read_into(pieces[1], start);
    if (!pieces[0].view(at::kByte).equal(pieces[1].view(at::kByte))) return false;
  }
  return true;
}

/// A folder of DeepSpeed's may keep its `latest` beside whole weights, after the checkpoint itself
/// has been deleted.
std::optional<fs::path> find_checkpoint_beside_weights(const fs::path& folder,
                                                       const std::string& tag) {
  try {
    return find_checkpoint(folder, tag);
  } catch (const Error&) {
    if (tag.empty() && find_weights(folder) && list_checkpoints(folder).empty())
      return std::nullopt;
    throw;
  }
}

}  // namespace

WeightSource WeightSource::open(const fs::path& given, const std::string& tag) {
  const fs::path path = locate_model(given);
  if (!fs::is_directory(path))
    return {path, decode_weights(read_weights_file(path), fs::absolute(path).parent_path())};
  const auto found = find_checkpoint_beside_weights(path, tag);
  if (!found) return {path, decode_weights(read_model_folder(path), path)};
  if (!fs::exists(*found / Manifest::kFileName)) return {*found, read_deepspeed_checkpoint(*found)};
  const auto reader = std::make_shared<CheckpointReader>(*found);
  return {*found, reader->tensors(/*optimizer=*/false), reader};
}

WeightSource WeightSource::open_base(const fs::path& given) {
  const fs::path path = locate_model(given);
  const auto file = fs::is_directory(path) ? find_weights(path) : std::nullopt;
  return open(file.value_or(path), "");
}

const FineTuning& WeightSource::fine_tuning() const {
  static const FineTuning kNone;
  return checkpoint ? checkpoint->manifest().fine_tuning : kNone;
}

std::string read_model_config(const fs::path& source) {
  const fs::path path = locate_model(source);
  if (!fs::is_directory(path)) return "";
  const auto found = find_checkpoint_beside_weights(path, "");
  if (found && fs::exists(*found / Manifest::kFileName)) {
    const auto reader = std::make_shared<CheckpointReader>(*found);
    const std::string& given = reader->manifest().model_config;
    return given.empty() ? Record(*reader).config() : given;
  }
  const fs::path config = model_root(path) / "config.json";
  if (!fs::exists(config)) return "";
  json::object parsed = read_relaxed_json(config);
  // Such weights are decoded as they are read, so the config that goes with them is a plain one.
  drop_decoded_format(parsed);
  return pretty_json(parsed);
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
  for (const auto& [names, shape, is_buffer, resizable, is_optional] : wanted) {
    const StoredTensor* match = nullptr;
    for (const std::string& name : names) {
      const auto node = offered.extract(name);
      if (node.empty()) continue;
      recognized.insert(node.mapped());
      if (match == nullptr) match = node.mapped();
      if (match != node.mapped() && !have_same_values(*match, *node.mapped())) {
        fail(source.path, " has different values for ", match->name, " and ", node.mapped()->name,
             ", which are one tied weight in the model. Untie them, as with "
             "\"tie_word_embeddings\": false, or skip one with load_weights' rename.");
      }
    }
    if (match == nullptr) {
      if (!is_optional) report.missing.push_back(names.front());
    } else if (at::isComplexType(match->dtype) && !is_buffer) {
      fail(source.path, ": ", match->name,
           " is complex, and the model's is real. Build the model that was saved.");
    } else if (!is_buffer && at::isIntegralType(match->dtype, /*includeBool=*/false)) {
      fail(source.path, ": ", match->name, " holds ", match->dtype,
           " codes, which zeroshard cannot decode. Load the model's unquantized weights.");
    } else if (match->shape != shape && !(is_buffer && (resizable || match->resizable))) {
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
         ". Build the model that was saved, or call load_weights with allow_mismatched.");
  }
  const bool nothing_fits = recognized.empty() && !wanted.empty();
  if (nothing_fits || (!report.missing.empty() && !options.allow_missing) ||
      (!report.unexpected.empty() && !options.allow_unexpected)) {
    fail(source.path, " does not fit the model. Missing from it: [", listing(report.missing),
         "]. Not in the model: [", listing(report.unexpected),
         "]. Build the model that was saved, or "
         "call load_weights with rename, allow_missing or allow_unexpected.");
  }
  return matches;
}

}  // namespace zeroshard
