#pragma once

#include "formats/model_folder.h"

namespace zeroshard {

/// What becomes of the files in a folder when a model is written into it.
struct EarlierModel {
  /// `is_in_place` says that the model is read from the folder itself, whose files then all belong
  /// to it. Throws if a reader would combine the folder's adapters with the new weights.
  EarlierModel(const fs::path& folder, const ModelFolder& model, bool is_in_place);

  Files arriving;  // The model's small files that must be written.
  /// The files that the new ones replace, or that a reader would take for a part of the new model.
  std::vector<std::string> leaving;
  /// The new subfolder that keeps those files. Empty if zeroshard wrote them, for this same model.
  std::string archive;
};

}  // namespace zeroshard
