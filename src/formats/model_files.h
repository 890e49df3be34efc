#pragma once

// Where a Hugging Face model's files are. The command line links this too, so it uses nothing of
// LibTorch.

#include <vector>

#include "base/file.h"

namespace zeroshard {

/// Returns `source` if that path exists. Otherwise treats `source` as a model's name and returns
/// the model's snapshot folder in the local Hugging Face cache, or throws if the cache lacks it.
fs::path locate_model(const fs::path& source);

/// The inverse of `locate_model`: the model's name if `folder` is a snapshot in a Hugging Face
/// cache, and otherwise `folder` itself.
std::string model_name(const fs::path& folder);

/// The folder with the config and the tokenizer of the weights in `folder`. For a checkpoint, that
/// is the folder above it, which holds `latest`.
fs::path model_root(const fs::path& folder);

/// A file that a model needs besides its weights and config.json: a part of the tokenizer, a chat
/// template, or a config for generation or preprocessing. It may have up to 1 GiB.
struct Companion {
  void copy_to(const fs::path& other_folder) const;
  /// Whether the other folder has a file of this name with other contents.
  bool differs_in(const fs::path& other_folder) const;

  fs::path folder;
  fs::path name;  // Relative to `folder`.
};

std::vector<Companion> companion_files(const fs::path& folder);

}  // namespace zeroshard
