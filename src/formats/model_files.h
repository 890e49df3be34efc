#pragma once

// Where a Hugging Face model's files are. The command line links this too, so it uses nothing of
// LibTorch.

#include <map>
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

/// The contents of small files, by their paths within a folder.
using Files = std::map<std::string, std::string>;

/// Whether the file exists with exactly these contents.
bool holds_bytes(const fs::path& file, std::string_view bytes);

/// The names of the files that a model needs besides its weights and config.json: the tokenizer,
/// chat templates, the configs for generation and preprocessing, and any code that those name.
std::vector<std::string> companion_names(const fs::path& folder);
/// Those files, each of which may have up to 1 GiB.
Files read_companions(const fs::path& folder);

}  // namespace zeroshard
