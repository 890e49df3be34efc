#include "checkpoint/export_contents.h"

#include "base/fail.h"
#include "checkpoint/base_model.h"
#include "checkpoint/full_tensors.h"
#include "formats/hugging_face.h"

namespace zeroshard {
namespace {

constexpr int64_t kUsualFileBytes = 5'000'000'000;

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

bool is_adapter_matrix(const std::string& name) {
  return name.ends_with(kLoraA + 1) || name.ends_with(kLoraB + 1);
}

/// The adapters, and all else that the base's files lack. Of a module that was trained beside the
/// adapters, PEFT wants every tensor.
ModelFolder own_adapters(const Exported& model, const ConsolidateOptions& options) {
  const FineTuning& tuning = model.tuning;
  std::set<std::string> modules;
  for (const std::string& name : tuning.trained) {
    if (!is_adapter_matrix(name)) modules.insert(module_of(name));
  }
  const std::set<std::string> added(tuning.added.begin(), tuning.added.end());
  DerivedTensors tensors;
  for (const DerivedTensor& tensor : model.tensors) {
    const std::string module = module_of(tensor.name);
    const bool is_whole = modules.contains(module);
    if (is_whole &&
        (tuning.adapters.contains(module) || !tensor.aliases.empty() || module == tensor.name)) {
      fail(tensor.name,
           " was trained, and is tied, has no module of its own, or lies beside an "
           "adapter. PEFT cannot load that. Merge the adapters instead.");
    }
    // A normalization's statistics change in training, even if its weights are frozen.
    const bool is_statistic =
        model.buffers.contains(tensor.name) && model.buffers.contains(module + ".running_mean");
    if (is_whole || is_statistic || is_adapter_matrix(tensor.name) || added.contains(tensor.name))
      tensors.push_back(tensor);
  }
  const bool is_language_model = model.config.find("ForCausalLM\"") != std::string::npos ||
                                 model.config.find("LMHeadModel\"") != std::string::npos;
  ModelFolder folder = adapter_folder(tuning.adapters, tensors, modules,
                                      model_name(base_of(model, options)), is_language_model);
  convert_to(folder.weights.front().tensors,
             options.source_dtype ? at::kFloat : options.dtype.value_or(at::kFloat), {});
  return folder;
}

/// Only the library knows what its wrappers' names mean.
void refuse_unknown_adapters(const DerivedTensors& tensors) {
  for (const DerivedTensor& tensor : tensors) {
    if (!tensor.name.starts_with("base_model.model.") &&
        tensor.name.find(".base_layer.") == std::string::npos)
      continue;
    fail(tensor.name,
         " belongs to a model of PEFT's, and this checkpoint has no record of its "
         "adapters. Load it into that model with zs.load_weights, and call "
         "zeroshard.hf.save_pretrained.");
  }
}

/// The dtype to convert to, or nullopt to keep each tensor's own.
std::optional<at::ScalarType> wanted_dtype(const Exported& model, bool is_published,
                                           const ConsolidateOptions& options) {
  if (!options.source_dtype)
    return is_published ? options.dtype : options.dtype.value_or(at::kFloat);
  if (is_published || (model.has_own_dtypes && model.config.empty())) return std::nullopt;
  const at::ScalarType named = dtype_in_config(model.config);
  // Tensors in another dtype beside those of the config's were kept so on purpose.
  if (model.has_own_dtypes && std::ranges::count(model.tensors, named, &DerivedTensor::dtype) > 0 &&
      named != at::kFloat)
    return std::nullopt;
  return named;
}

ModelFolder whole_model(const Exported& model, bool is_file, const ConsolidateOptions& options,
                        const fs::path& scratch) {
  DerivedTensors tensors = model.tensors;
  const auto merged = merge_adapters(model.tuning.adapters, tensors);
  const bool are_adapters = model.has_library_adapters && !options.merge;
  std::optional<ModelFolder> published;
  // A single file is for `load_state_dict`, and so has the names of the model in memory.
  if (!is_file || (model.has_library_adapters && options.merge))
    published = model.publish(scratch, !are_adapters);
  if (!published && model.has_library_adapters && options.merge)
    fail("a tuned prompt cannot be merged into the model's weights. Export it without merging.");
  if (!published && (!is_file || options.merge)) refuse_unknown_adapters(tensors);
  ModelFolder folder = published.value_or(ModelFolder{{{kSafetensorsFile, tensors}}});

  const auto dtype = wanted_dtype(model, published && !is_file, options);
  std::set<std::string> kept = dtype ? model.kept_in_fp32(*dtype) : std::set<std::string>();
  if (options.source_dtype) kept.insert(model.buffers.begin(), model.buffers.end());
  for (WeightsFile& file : folder.weights) {
    if (dtype) convert_to(file.tensors, *dtype, kept);
    for (DerivedTensor& tensor : file.tensors) tensor.substitute(merged);
  }
  if (is_file || (published && are_adapters)) return folder;

  if (!published || dtype || options.max_file_bytes)
    folder.divide(options.max_file_bytes.value_or(kUsualFileBytes));
  const std::string own = folder.files.contains(kConfigFile) ? folder.files[kConfigFile] : "";
  const std::string& config = model.config.empty() ? own : model.config;
  if (!config.empty() && (dtype || config != own))
    folder.set_config(config, dtype.value_or(dtype_in_config(own.empty() ? config : own)));
  return folder;
}

}  // namespace

fs::path base_of(const Exported& model, const ConsolidateOptions& options) {
  if (!options.base.empty()) return locate_model(options.base);
  if (model.tuning.base.empty()) return {};
  const fs::path source = model.tuning.base.front().source;
  const bool is_in_folder =
      fs::is_regular_file(source) && fs::exists(source.parent_path() / kConfigFile);
  return is_in_folder ? source.parent_path() : source;
}

ModelFolder export_contents(const Exported& model, bool is_file, const ConsolidateOptions& options,
                            const fs::path& scratch) {
  if (options.merge || model.tuning.adapters.empty())
    return whole_model(model, is_file, options, scratch);
  // The library's folder tells the kind of model, and has the tokenizer.
  std::optional<ModelFolder> whole;
  if (!is_file) std::ignore = failure_of([&] { whole = model.publish(scratch, true); });
  Exported described = model;
  if (whole && model.config.empty()) described.config = whole->files[kConfigFile];
  ModelFolder folder = own_adapters(described, options);
  if (!whole) return folder;
  folder.tokenizer = whole->tokenizer;
  for (const auto& [name, bytes] : whole->files) {
    if (name != kConfigFile && weights_family(name) == name) folder.files.emplace(name, bytes);
  }
  return folder;
}

}  // namespace zeroshard
