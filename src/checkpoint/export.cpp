#include "checkpoint/export.h"

#include <boost/algorithm/string/predicate.hpp>

#include "base/notice.h"
#include "base/plain_tensors.h"
#include "checkpoint/export_contents.h"
#include "checkpoint/full_tensors.h"
#include "formats/deepspeed.h"
#include "formats/earlier_model.h"
#include "formats/file_switch.h"
#include "formats/hugging_face.h"
#include "formats/writers.h"

namespace zeroshard {
namespace {

bool is_same_path(const fs::path& first, const fs::path& second) {
  std::error_code missing;
  return fs::equivalent(first, second, missing);
}

/// The files that hold the weights at `source`, which may be a folder, an index or a file.
std::vector<fs::path> files_of(const fs::path& source) {
  if (source.empty() || !fs::exists(source)) return {};
  if (is_deepspeed_checkpoint(source)) return {fs::directory_iterator(source), {}};
  const auto first = fs::is_directory(source) ? find_weights(source) : fs::absolute(source);
  if (!first || first->extension() != ".json")
    return first ? std::vector{*first} : std::vector<fs::path>();
  std::vector<fs::path> files;
  for (const auto& entry : fs::directory_iterator(first->parent_path())) {
    if (weights_family(entry.path()) == weights_family(*first)) files.push_back(entry);
  }
  return files;
}

/// Throws if the weights are read from one of the `replaced` files, or checkpoints need one.
void refuse_replacing_inputs(const Exported& model, const ConsolidateOptions& options,
                             const fs::path& output, const std::vector<fs::path>& replaced) {
  std::set<fs::path> sources{model.source};
  for (const auto& tensor : model.tuning.base) sources.insert(tensor.source);
  if (!model.tuning.base.empty()) sources.insert(base_of(model, options));
  for (const fs::path& source : sources) {
    for (const fs::path& input : files_of(source)) {
      if (std::ranges::any_of(replaced,
                              [&](const auto& each) { return is_same_path(input, each); }))
        fail("writing ", output, " would overwrite the input ", input, ". Choose another output.");
    }
  }
}

/// Opens the files' tensors, and writes one file at a time.
class WeightsWriter {
 public:
  WeightsWriter(const Exported& model, ModelFolder& folder, Progress progress)
      : progress_(std::move(progress)) {
    for (WeightsFile& file : folder.weights) {
      sort_by_source(file.tensors, model.tensors);
      // That is the order of a safetensors file, in which every tensor is aligned.
      if (!names_torch_file(file.name)) {
        std::ranges::stable_sort(file.tensors, std::greater<>(), [](const DerivedTensor& each) {
          return at::elementSize(each.dtype);
        });
      }
    }
    tensors_ = model.open(folder.tensors(), folder.call);
    for (const StoredTensor& tensor : tensors_) total_ += tensor.bytes();
  }

  void require_space_in(const fs::path& folder) const {
    require_space(folder, total_, "the model", "Nothing was written. Free some space.");
  }

  /// Call this for the folder's files in their order.
  void write(const WeightsFile& file, const fs::path& path,
             const std::optional<json::object>& outer) {
    const auto first = tensors_.begin() + std::exchange(next_, next_ + std::ssize(file.tensors));
    const StoredTensors own(first, tensors_.begin() + next_);
    const TensorWriter writer{[this](int64_t bytes) {
      if (progress_) progress_(done_ += bytes, total_);
    }};
    names_torch_file(path) ? writer.write_torch_file(path, own, outer)
                           : writer.write_safetensors(path, own, file.metadata);
  }

 private:
  Progress progress_;
  StoredTensors tensors_;
  int64_t next_ = 0;
  int64_t done_ = 0;
  int64_t total_ = 0;
};

void export_file(const Exported& model, const fs::path& output, const ConsolidateOptions& options) {
  if (fs::is_directory(output)) fail(output, " is a folder. Give the file another name.");
  refuse_replacing_inputs(model, options, output, {output});
  const fs::path parent = fs::absolute(output).parent_path();
  if (std::error_code error; !fs::create_directories(parent, error) && error)
    fail("cannot create the folder ", parent, ": ", error.message());
  ModelFolder contents = export_contents(model, /*is_file=*/true, options, parent);
  contents.weights = {{output.filename(), contents.tensors()}};
  WeightsWriter writer(model, contents, options.progress);
  writer.require_space_in(parent);
  std::optional<json::object> outer;
  // Lightning reads this key to choose the migrations that a checkpoint needs. Since version 2.0
  // there have been none for the weights.
  if (options.nested)
    outer.emplace(model.outer_state()).emplace("pytorch-lightning_version", "2.0.0");
  writer.write(contents.weights.front(), output, outer);
}

/// A tokenizer beside the source comes first, then the one that the library knows, and then the
/// base's.
void add_companions(const Exported& model, const fs::path& base, ModelFolder& contents) {
  if (!model.root.empty()) {
    const Files known = std::exchange(contents.tokenizer, std::nullopt).value_or(Files());
    contents.inherit(read_companions(model.root));
    contents.inherit(known);
  }
  if (model.takes_base_tokenizer && fs::is_directory(base))
    contents.inherit(read_companions(model_root(base)));
}

void export_folder(const Exported& model, const fs::path& output,
                   const ConsolidateOptions& options) {
  FileSwitch files(output);
  ModelFolder contents = export_contents(model, /*is_file=*/false, options, files.scratch());
  if (!options.merge && !model.tuning.adapters.empty() && find_weights(output)) {
    fail(output, " holds a whole model, and transformers would mistake it for the base of these ",
         "adapters. Choose another output, or merge the adapters.");
  }
  const fs::path base = base_of(model, options);
  add_companions(model, base, contents);
  const EarlierModel earlier(output, contents, is_same_path(model.root, output));
  std::vector<fs::path> replaced;
  replaced.reserve(earlier.leaving.size());
  for (const std::string& name : earlier.leaving) replaced.push_back(output / name);
  refuse_replacing_inputs(model, options, output, replaced);

  WeightsWriter writer(model, contents, options.progress);
  writer.require_space_in(output);
  const auto add_small_files = [&](bool indexes) {
    for (const auto& [name, bytes] : earlier.arriving) {
      if ((weights_family(name) != name) == indexes) replace_file(files.add(name), bytes);
    }
  };
  add_small_files(/*indexes=*/false);
  for (const WeightsFile& file : contents.weights) writer.write(file, files.add(file.name), {});
  add_small_files(/*indexes=*/true);
  files.commit(earlier.leaving, earlier.archive);
  if (!earlier.archive.empty()) {
    print_notice(output, " held another model, which has been replaced. Its files ",
                 listing(earlier.leaving), " have been moved to ", output / earlier.archive, ".");
  }
}

}  // namespace

void export_model(const Exported& model, const fs::path& output,
                  const ConsolidateOptions& options) {
  const PlainTensors plain;
  if (output.empty()) fail("the output has an empty name. Name a file or a folder.");
  if (options.nested && !names_torch_file(output))
    fail("only a .pt file can nest the weights beside other state, and ", output, " is not one.");
  const bool is_file =
      names_torch_file(output) || boost::iequals(output.extension().string(), ".safetensors");
  is_file ? export_file(model, output, options) : export_folder(model, output, options);
}

}  // namespace zeroshard
