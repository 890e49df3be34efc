#include "checkpoint/save_weights.h"

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "checkpoint/base_model.h"
#include "checkpoint/export.h"
#include "checkpoint/full_tensors.h"
#include "checkpoint/record.h"

namespace zeroshard {
namespace {

/// Reading a tensor gathers its bucket.
StoredTensors open_in_buckets(ModelTensors& model, const DerivedTensors& tensors,
                              const DerivedTensor::Call& call) {
  struct Reading {
    ExportBuckets buckets;
    std::optional<size_t> index;
    Elements values;
  };
  const auto reading = std::make_shared<Reading>(
      Reading{ExportBuckets(model, tensors, call, FullTensorOptions().bucket_bytes)});
  StoredTensors stored;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const auto read = [reading, index](const at::Tensor& out, int64_t first) {
      if (std::exchange(reading->index, index) != index)
        reading->values = reading->buckets.reach(index);
      reading->values.read(out, first);
    };
    stored.push_back(tensors[index].stored({element_count(tensors[index].shape), read}));
  }
  return stored;
}

}  // namespace

void save_weights(ModuleRef module, const fs::path& output, const std::string& model_config,
                  const ConsolidateOptions& options) {
  save_weights(view_of(module.get()), output, model_config, options);
}

void save_weights(const ModelView& view, const fs::path& output, const std::string& model_config,
                  const ConsolidateOptions& options) {
  if (!options.tag.empty()) fail("save_weights saves the module as it is now. Give it no tag.");
  ModelTensors tensors(view, "save_weights");
  const PlainTensors plain;
  Exported model{.tensors = tensors.tensors(), .config = model_config, .has_own_dtypes = true};
  for (size_t i = tensors.parameters().size(); i < model.tensors.size(); ++i)
    model.buffers.insert(model.tensors[i].name);
  if (Group* group = tensors.group()) {
    model.tuning = describe_fine_tuning(view, tensors.parameters(), *group);
    // `consolidate` would take the frozen weights from there too.
    if (!model.tuning.base.empty()) tensors.prefer_origins();
  }
  model.publish = [&](const fs::path& scratch, bool merged) {
    return publish(view, scratch, merged);
  };
  model.has_library_adapters = view.library.has_adapters;
  model.kept_in_fp32 = view.kept_in_fp32;
  model.takes_base_tokenizer = !view.library.publish || !options.base.empty();
  model.open = [&](const DerivedTensors& all, const DerivedTensor::Call& call) {
    return open_in_buckets(tensors, all, call);
  };
  ConsolidateOptions reporting = options;
  reporting.progress = [&](int64_t done, int64_t total) {
    tensors.go_on();
    if (options.progress) options.progress(done, total);
  };
  tensors.lead([&] { export_model(model, output, reporting); });
}

}  // namespace zeroshard
