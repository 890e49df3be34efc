#include "checkpoint/consolidate.h"

#include <boost/algorithm/string/case_conv.hpp>
#include <c10/util/ScopeExit.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "base/remove_tree.h"
#include "checkpoint/base_model.h"
#include "checkpoint/folder.h"
#include "checkpoint/save.h"
#include "checkpoint/source.h"
#include "formats/deepspeed.h"
#include "formats/hugging_face.h"
#include "formats/model_files.h"
#include "formats/model_folder.h"
#include "model/shard_model.h"

namespace zeroshard {
namespace {

/// The entries that stand beside "state_dict" in a nested .pt file.
json::object outer_object(const WeightSource& source) {
  // Lightning reads this key to choose the migrations that a checkpoint needs. Since version 2.0
  // there have been none for the weights.
  const json::key_value_pair version("pytorch-lightning_version", "2.0.0");
  if (!source.checkpoint) return {{version.key(), version.value()}};
  const Manifest& manifest = source.checkpoint->manifest();
  json::object outer = manifest.user_state.is_object()
                           ? manifest.user_state.get_object()
                           : json::object{{"user_state", manifest.user_state}};
  if (outer.contains("state_dict")) {
    fail(source.path,
         ": its user state has the key \"state_dict\", where the weights would go. "
         "Consolidate it without nesting.");
  }
  if (const json::value* steps = manifest.training.if_contains("steps"))
    outer.emplace("global_step", *steps);
  outer.insert(version);
  return outer;
}

std::string suffix_of(const fs::path& path) {
  return boost::to_lower_copy(path.extension().string());
}

bool names_torch_file(const fs::path& path) {
  const std::string suffix = suffix_of(path);
  return suffix == ".pt" || suffix == ".pth" || suffix == ".bin" || suffix == ".ckpt";
}

bool is_same_path(const fs::path& first, const fs::path& second) {
  std::error_code missing;
  return fs::equivalent(first, second, missing);
}

/// Throws if writing `output` would replace a file from which the weights are read.
void refuse_overwriting_input(const WeightSource& source, const fs::path& output, bool is_file) {
  if (source.path.empty() || source.checkpoint) return;
  std::vector<fs::path> inputs{source.path};
  if (is_deepspeed_checkpoint(source.path)) {
    inputs.assign(fs::directory_iterator(source.path), {});
  } else if (fs::is_directory(source.path)) {
    inputs = weight_files_in(source.path);
  }
  for (const fs::path& input : inputs) {
    const bool replaced =
        is_file ? is_same_path(input, output)
                : is_safetensors_weights(input) && is_same_path(input, output / input.filename());
    if (replaced)
      fail("writing ", output, " would overwrite the input ", input, ". Choose another output.");
  }
}

/// The folder or file from which training started, or an empty path if that is not known.
fs::path base_of(const WeightSource& source, const ConsolidateOptions& options) {
  if (!options.base.empty()) return locate_model(options.base);
  const auto& base = source.fine_tuning().base;
  return base.empty() ? fs::path() : fs::path(base.front().source);
}

ModelFolder folder_contents(const WeightSource& source, const fs::path& output,
                            const std::string& config, const fs::path& base) {
  ModelFolder model{source.tensors, config};
  if (!source.path.empty()) {
    const bool from_folder = fs::is_directory(source.path);
    const fs::path root =
        from_folder ? model_root(source.path) : fs::absolute(source.path).parent_path();
    model.is_in_place = is_same_path(root, output);
    if (from_folder && !model.is_in_place) model.companions = companion_files(root);
  }
  if (model.companions.empty() && fs::is_directory(base) && !model.is_in_place) {
    model.is_in_place = is_same_path(model_root(base), output);
    if (!model.is_in_place) model.companions = companion_files(model_root(base));
  }
  return model;
}

/// The adapters, and the modules that were trained beside them, of which PEFT wants every tensor.
PeftFolder adapters_of(WeightSource source, const ConsolidateOptions& options) {
  const FineTuning& tuning = source.fine_tuning();
  PeftFolder peft{.adapters = tuning.adapters};
  std::set<std::string> modules;
  for (const std::string& name : tuning.trained) {
    if (!name.ends_with(kLoraA) && !name.ends_with(kLoraB))
      modules.insert(name.substr(0, name.rfind('.')));
  }
  if (!modules.empty()) add_base(source, options.base);
  for (const StoredTensor& tensor : source.tensors) {
    const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
    const bool is_whole = modules.contains(module);
    if (is_whole &&
        (tuning.adapters.contains(module) || !tensor.aliases.empty() || module == tensor.name)) {
      fail(source.path, ": ", tensor.name,
           " was trained, and is tied, has no module of its own, or ",
           "lies beside an adapter. PEFT cannot load that. Merge the adapters instead.");
    }
    if (is_whole || tensor.name.ends_with(kLoraA) || tensor.name.ends_with(kLoraB))
      peft.tensors.push_back(tensor);
  }
  peft.whole_modules.assign(modules.begin(), modules.end());
  peft.base_model = model_name(base_of(source, options));
  return peft;
}

at::ScalarType dtype_in_config(const std::string& config) {
  json::object root = parse_relaxed_json(config.empty() ? "{}" : config, "the model's config");
  const json::value name = root["dtype"].is_null() ? root["torch_dtype"] : root.at("dtype");
  // transformers takes a config that names no dtype for one of fp32 weights.
  if (name.is_null() || name == "float32") return at::kFloat;
  if (name == "bfloat16") return at::kBFloat16;
  if (name != "float16")
    fail("the model's config has the dtype ", name, ". Name the dtype to write.");
  return at::kHalf;
}

void check_output(const WeightSource& source, const fs::path& output, bool is_file,
                  const ConsolidateOptions& options) {
  if (!at::isFloatingType(options.dtype))
    fail("cannot write weights as ", options.dtype, ". Choose a floating-point dtype.");
  if (options.nested && !names_torch_file(output)) {
    fail("only a .pt file can nest the weights beside other state, and ", output, " is not one.");
  }
  const fs::path folder = is_file ? fs::absolute(output).parent_path() : output;
  if (source.checkpoint && fs::exists(folder) && fs::equivalent(folder, source.path)) {
    fail(output, " is inside the checkpoint itself. Write it somewhere else.");
  }
  if (is_file && fs::is_directory(output))
    fail(output, " is a folder. Give the file another name.");
  refuse_overwriting_input(source, output, is_file);
  if (const fs::path base = base_of(source, options);
      !source.fine_tuning().base.empty() && fs::exists(base))
    refuse_overwriting_input({base}, output, is_file);
  if (std::error_code error; is_file && !fs::create_directories(folder, error) && error) {
    fail("cannot create the folder ", folder, ": ", error.message());
  }
}

void write_output(WeightSource source, const fs::path& output, const std::string& config,
                  const ConsolidateOptions& options) {
  const PlainTensors plain;
  const bool is_file = names_torch_file(output) || suffix_of(output) == ".safetensors";
  check_output(source, output, is_file, options);
  std::optional<PeftFolder> peft;
  if (options.merge || source.fine_tuning().adapters.empty()) {
    add_base(source, options.base);
    if (!source.fine_tuning().adapters.empty()) merge_adapters(source);
  } else {
    peft = adapters_of(source, options);
    source.tensors = peft->stored_tensors();
  }

  TensorWriter writer{.float_dtype =
                          options.source_dtype ? dtype_in_config(config) : options.dtype};
  int64_t total = 0;
  int64_t done = 0;
  for (const StoredTensor& tensor : source.tensors) total += writer.bytes_of(tensor);
  if (options.progress)
    writer.wrote = [&](int64_t bytes) { options.progress(done += bytes, total); };
  if (names_torch_file(output)) {
    return writer.write_torch_file(
        output, source.tensors,
        options.nested ? std::optional(outer_object(source)) : std::nullopt);
  }
  if (is_file) return writer.write_safetensors(output, source.tensors);
  const ModelFolder model = folder_contents(source, output, config, base_of(source, options));
  if (!peft) return write_model_folder(output, model, writer, options.max_file_bytes);
  peft->companions = model.companions;
  peft->is_language_model = config.find("ForCausalLM\"") != std::string::npos ||
                            config.find("LMHeadModel\"") != std::string::npos;
  peft->write(output, writer);
}

StoredTensor in_memory(const std::vector<std::string>& names, const at::Tensor& tensor) {
  const PlainTensors plain;
  const auto read = [values = tensor.detach().reshape(-1)](std::span<char> out, int64_t first) {
    const int64_t count = std::ssize(out) / values.element_size();
    at::from_blob(out.data(), {count}, values.scalar_type()).copy_(values.narrow(0, first, count));
  };
  return {names.front(),
          tensor.scalar_type(),
          tensor.sizes().vec(),
          read,
          {names.begin() + 1, names.end()}};
}

}  // namespace

void consolidate(const fs::path& checkpoint, const fs::path& output,
                 const ConsolidateOptions& options) {
  const WeightSource source = WeightSource::open(checkpoint, options.tag);
  write_output(source, output,
               source.checkpoint ? source.checkpoint->manifest().model_config
                                 : read_model_config(source.path),
               options);
}

void save_weights(ModuleRef module, const fs::path& output, const std::string& model_config,
                  const ConsolidateOptions& options) {
  save_weights(view_of(module.get()), output, model_config, options);
}

void save_weights(const ModelView& model, const fs::path& output, const std::string& model_config,
                  const ConsolidateOptions& options) {
  if (!options.tag.empty()) fail("save_weights saves the module as it is now. Give it no tag.");
  const std::vector<ModelParameter> parameters = list_parameters(model);
  if (is_plain(parameters)) {
    check_buffers(list_buffers(model));
    WeightSource source;
    for (const ModelParameter& parameter : parameters)
      source.tensors.push_back(in_memory(parameter.names, parameter.leaves.front()));
    for (const auto& [name, buffer] : list_buffers(model))
      source.tensors.push_back(in_memory({name}, buffer));
    return write_output(source, output, model_config, options);
  }
  // Save a temporary checkpoint and consolidate it, so that no rank holds even one whole parameter.
  const fs::path target = (fs::absolute(output) / "").lexically_normal().parent_path();
  const fs::path scratch = target.parent_path() / text(".", target.filename().string(), ".shards");
  const fs::path saved = save_checkpoint(model, scratch, {.model_config = model_config});
  Group& group = groups_of_model(parameters).all;
  group.run_on_first_rank("save_weights", [&](const std::function<void()>& goes_on) {
    const auto clean_up = c10::make_scope_exit([&] {
      std::error_code ignored;
      remove_tree(scratch, ignored);
    });
    ConsolidateOptions reporting = options;
    reporting.progress = [&](int64_t done, int64_t total) {
      goes_on();
      if (options.progress) options.progress(done, total);
    };
    consolidate(saved, output, reporting);
  });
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
  return pretty_json(report);
}

}  // namespace zeroshard
