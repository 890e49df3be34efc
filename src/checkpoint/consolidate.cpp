// The calls that read a checkpoint with no model: `consolidate` and `inspect_checkpoint`.

#include "base/notice.h"
#include "checkpoint/base_model.h"
#include "checkpoint/export.h"
#include "checkpoint/folder.h"
#include "checkpoint/record.h"
#include "formats/deepspeed.h"
#include "formats/long_integers.h"

namespace zeroshard {
namespace {

json::object outer_state_of(const WeightSource& source) {
  if (is_deepspeed_checkpoint(source.path)) return read_deepspeed_client_state(source.path);
  if (!source.checkpoint) return {};
  const Manifest& manifest = source.checkpoint->manifest();
  json::object outer = manifest.user_state.is_object() && !long_integer_in(manifest.user_state)
                           ? manifest.user_state.get_object()
                           : json::object{{"user_state", manifest.user_state}};
  if (outer.contains("state_dict")) {
    fail(source.path,
         ": its user state has the key \"state_dict\", where the weights would go. "
         "Consolidate it without nesting.");
  }
  if (const json::value* steps = manifest.training.if_contains("steps"))
    outer.emplace("global_step", *steps);
  return outer;
}

/// Adds what a checkpoint has beside its own weights, and returns the names that are no parameters.
std::set<std::string> complete_checkpoint(WeightSource& source, const fs::path& base) {
  std::set<std::string> buffers;
  for (const Manifest::Tensor& tensor : source.checkpoint->manifest().tensors) {
    if (tensor.role == Manifest::Role::kBuffer) buffers.insert(tensor.name);
  }
  std::ranges::move(base_tensors(source, base), std::back_inserter(source.tensors));
  for (const StoredTensor& tensor : source.checkpoint->extra_state(0)) {
    if (tensor.name.ends_with(kPickleSuffix)) {
      print_notice(tensor.name,
                   " is left out, since only a checkpoint holds extra state that is no tensor.");
      continue;
    }
    source.tensors.push_back(tensor);
    buffers.insert(tensor.name);
  }
  return buffers;
}

}  // namespace

void consolidate(const fs::path& checkpoint, const fs::path& output,
                 const ConsolidateOptions& options) {
  WeightSource source = WeightSource::open(checkpoint, options.tag);
  Exported model{.tuning = source.fine_tuning()};
  Record record;
  if (source.checkpoint) {
    std::error_code missing;
    if (fs::equivalent(output, source.path, missing) ||
        fs::equivalent(fs::absolute(output).parent_path(), source.path, missing))
      fail(output, " is inside the checkpoint itself. Write it somewhere else.");
    record = Record(*source.checkpoint);
    model.buffers = complete_checkpoint(source, options.base);
    model.config = source.checkpoint->manifest().model_config;
    if (model.config.empty()) model.config = record.config();
  } else {
    model.config = read_model_config(source.path);
    model.has_own_dtypes = !is_deepspeed_checkpoint(source.path);
    model.source = source.path;
  }
  model.tensors = copies_of(source.tensors);
  model.publish = [&](const fs::path&, bool merged) {
    std::optional<ModelFolder> folder = record.folder(merged);
    // PEFT would add to the folder's own model card, and the recorded one is blank.
    if (folder && fs::exists(output / "README.md")) folder->files.erase("README.md");
    return folder;
  };
  model.has_library_adapters = record.has_adapters();
  model.kept_in_fp32 = [&](at::ScalarType dtype) { return record.kept_in_fp32(dtype); };
  if (fs::is_directory(source.path)) model.root = model_root(source.path);
  model.takes_base_tokenizer = record.takes_base_tokenizer() || !options.base.empty();
  model.outer_state = [&] { return outer_state_of(source); };
  model.open = [&](const DerivedTensors& tensors, const DerivedTensor::Call&) {
    const DerivedTensor::Lookup lookup = lookup_in(source.tensors, source.path);
    StoredTensors stored;
    for (const DerivedTensor& tensor : tensors)
      stored.push_back(tensor.stored(tensor.evaluate(lookup)));
    return stored;
  };
  export_model(model, output, options);
}

std::string inspect_checkpoint(const fs::path& checkpoint, const InspectOptions& options) {
  const fs::path path = require_checkpoint(checkpoint, options.tag);
  if (!fs::exists(path / Manifest::kFileName)) {
    fail(path,
         " is a DeepSpeed checkpoint, which has no checksums. It can be consolidated or loaded.");
  }
  CheckpointReader reader(path);
  const Manifest& manifest = reader.manifest();
  json::object report = parse_json(manifest.encode(), path.string()).as_object();
  report.erase("checksum");
  report["path"] = path.string();
  report["verified"] = options.verify;
  int64_t total = 0;
  int64_t done = 0;
  for (const Manifest::Part& part : manifest.files) total += part.bytes;
  for (const Manifest::Part& part : manifest.files) {
    if (options.verify) reader.verify(part);
    if (options.verify && options.progress) options.progress(done += part.bytes, total);
  }
  report.erase("user_state");
  // The user's state is added as text, since it may have integers of any size.
  std::string printed = pretty_json(report);
  return printed.insert(
      printed.rfind("\n}"),
      ",\n  \"user_state\": " + unwrap_long_integers(compact_json(manifest.user_state)));
}

}  // namespace zeroshard
