#include "checkpoint/record.h"

#include <ATen/ATen.h>

#include "base/failure_of.h"
#include "base/notice.h"
#include "formats/safetensors.h"

namespace zeroshard {
namespace {

constexpr std::string_view kRecordPrefix = "record/";
constexpr const char* kSummaryName = "summary.json";

const char* form_name(bool merged) { return merged ? "model" : "adapters"; }

std::string remedy_for(bool merged_adapters) {
  return text(
      "While the model is in memory, export it with zeroshard.hf.save_pretrained(model, folder",
      merged_adapters ? ", merge=True" : "", ").");
}

std::string text_of(const StoredTensor& tensor) {
  std::string bytes(tensor.bytes(), '\0');
  if (!bytes.empty()) tensor.read(bytes, 0);
  return bytes;
}

/// Throws unless the folder can be written with no help from the library.
json::array recordable_weights(const ModelFolder& folder) {
  json::array files;
  for (const WeightsFile& file : folder.weights) {
    const auto unrecordable = std::ranges::find_if(file.tensors, &DerivedTensor::calls);
    if (unrecordable != file.tensors.end())
      fail("only Python can compute its tensor ", unrecordable->name, ".");
    files.push_back({{"name", file.name},
                     {"metadata", json::value_from(file.metadata)},
                     {"tensors", DerivedTensor::to_json(file.tensors)}});
  }
  return files;
}

}  // namespace

std::optional<ModelFolder> publish(const ModelView& model, const fs::path& scratch, bool merged) {
  if (!model.library.publish) return std::nullopt;
  std::optional<Published> published = model.library.publish(scratch, merged);
  if (!published) return std::nullopt;
  ModelFolder folder{.weights = ModelFolder::weights_from_json(
                         parse_json(published->weights, "the model's tensors")),
                     .call = std::move(published->call),
                     .files = std::move(published->files)};
  if (published->tokenizer) folder.inherit(*published->tokenizer);
  return folder;
}

NamedTensors make_record(const ModelView& model, const fs::path& scratch, bool has_base) {
  Files parts;
  json::object summary{{"has_adapters", model.library.has_adapters}, {"has_tokenizer", false}};
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf})
    summary[text("kept_in_fp32_beside_", dtype_name(dtype, ""))] =
        json::value_from(model.kept_in_fp32(dtype));
  for (const bool merged : {true, false}) {
    if (!merged && !model.library.has_adapters) continue;
    const auto failure = failure_of([&] {
      const std::optional<ModelFolder> folder = publish(model, scratch, merged);
      if (!folder) return;
      summary[form_name(merged)] = recordable_weights(*folder);
      for (const auto& [name, bytes] : folder->files)
        parts[text(form_name(merged), "/", name)] = bytes;
      for (const auto& [name, bytes] : folder->tokenizer.value_or(Files())) {
        summary["has_tokenizer"] = true;
        if (!has_base) parts["tokenizer/" + name] = bytes;
      }
    });
    if (!failure) continue;
    const bool merges = merged && model.library.has_adapters;
    const std::string problem =
        text("`zeroshard consolidate` cannot write the ", merges ? "merged " : "",
             form_name(merged), " from this checkpoint: ", failure->substr(0, failure->find('\n')),
             " ", remedy_for(merges));
    summary[form_name(merged)] = problem;
    static thread_local std::set<std::string> printed;
    if (printed.insert(problem).second) print_notice(problem);
  }
  parts[kSummaryName] = compact_json(summary);
  NamedTensors tensors;
  for (auto& [name, bytes] : parts) {
    tensors.emplace_back(text(kRecordPrefix, name),
                         at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone());
  }
  return tensors;
}

Record::Record(CheckpointReader& reader) {
  if (!reader.manifest().has_record) return;
  for (const StoredTensor& tensor : reader.private_tensors(0)) {
    if (tensor.name.starts_with(kRecordPrefix))
      parts_[tensor.name.substr(kRecordPrefix.size())] = tensor;
  }
  summary_ = parse_json(text_of(parts_.at(kSummaryName)), "the checkpoint's record").as_object();
}

Files Record::files_under(const std::string& prefix) const {
  Files files;
  for (const auto& [name, tensor] : parts_) {
    if (name.starts_with(prefix)) files[name.substr(prefix.size())] = text_of(tensor);
  }
  return files;
}

std::optional<ModelFolder> Record::folder(bool merged) const {
  const char* form = form_name(merged || !has_adapters());
  const json::value* weights = summary_.if_contains(form);
  if (weights == nullptr) return std::nullopt;
  if (weights->is_string()) fail(weights->get_string().c_str());
  ModelFolder folder{.weights = ModelFolder::weights_from_json(*weights),
                     .files = files_under(text(form, "/")),
                     .tokenizer = files_under("tokenizer/")};
  for (const WeightsFile& file : folder.weights) check_relative_path(file.name, "a recorded file");
  for (const Files* files : {&folder.files, &*folder.tokenizer}) {
    for (const auto& [name, bytes] : *files) check_relative_path(name, "a recorded file");
  }
  return folder;
}

std::string Record::config() const {
  const auto found = parts_.find(text(form_name(true), "/", kConfigFile));
  return found != parts_.end() ? text_of(found->second) : "";
}

std::set<std::string> Record::kept_in_fp32(at::ScalarType dtype) const {
  const json::value* names =
      summary_.if_contains(text("kept_in_fp32_beside_", dtype_name(dtype, "")));
  return names != nullptr ? json::value_to<std::set<std::string>>(*names) : std::set<std::string>();
}

bool Record::has_adapters() const {
  return !summary_.empty() && summary_.at("has_adapters") == true;
}

bool Record::takes_base_tokenizer() const {
  return summary_.empty() || summary_.at("has_tokenizer") == true;
}

}  // namespace zeroshard
