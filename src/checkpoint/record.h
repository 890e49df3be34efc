#pragma once

// A checkpoint of a model from transformers, PEFT or diffusers has a *record* of the folder that
// the library would save, from which `consolidate` writes that folder with no Python. The record
// is a few tensors of bytes among rank 0's own state.

#include "checkpoint/reader.h"
#include "formats/model_folder.h"
#include "model/model_view.h"

namespace zeroshard {

/// Asks the model's library for its folder, with any adapters `merged` or else alone.
std::optional<ModelFolder> publish(const ModelView& model, const fs::path& scratch, bool merged);

/// Returns the tensors to save. What cannot be recorded gets a notice, and never fails the save.
/// The tokenizer of a model that `has_base` stays with that base.
NamedTensors make_record(const ModelView& model, const fs::path& scratch, bool has_base);

/// A checkpoint's record, which is empty if the checkpoint has none.
class Record {
 public:
  Record() = default;
  explicit Record(CheckpointReader& reader);

  /// Throws if the folder could not be recorded.
  std::optional<ModelFolder> folder(bool merged) const;
  /// The text of the whole model's config.json, or "".
  std::string config() const;
  std::set<std::string> kept_in_fp32(at::ScalarType dtype) const;
  bool has_adapters() const;
  /// Whether a base's tokenizer belongs to the model. After a change of vocabulary it does not.
  bool takes_base_tokenizer() const;

 private:
  Files files_under(const std::string& prefix) const;

  std::map<std::string, StoredTensor> parts_;
  json::object summary_;
};

}  // namespace zeroshard
