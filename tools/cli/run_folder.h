#pragma once

// The folder that `--out` names.

#include "base/folder_lock.h"
#include "base/json.h"
#include "model_flags.h"

namespace zeroshard::cli {

/// Keeps other jobs out of `folder` while the result lives. Only rank 0 makes a claim, and no
/// rehearsal does.
std::unique_ptr<FolderLock> claim_folder(const fs::path& folder);

/// Copies the tokenizer and the generation config of `--model` into `folder`, where `consolidate`
/// finds them. A file that is there already is kept.
void copy_companions(const ModelFlags& flags, const fs::path& folder);

/// The checkpoint in `folder` from which a run goes on. That is the one that `latest` names, or the
/// newest if that one has been deleted.
fs::path checkpoint_to_resume(const fs::path& folder);

/// Throws if the two model configs describe different functions. Settings that matter only in
/// training may differ.
void require_same_architecture(const json::object& saved, const json::object& given,
                               const fs::path& checkpoint);

}  // namespace zeroshard::cli
