#pragma once

#include <optional>

#include <c10/core/StorageImpl.h>

#include "base/fail.h"

namespace zeroshard {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

/// Where a parameter's values are stored.
struct Origin {
  std::string source;   // An absolute path.
  std::string formula;  // The JSON of a DerivedTensor's formula over the source's tensors.
  /// False for files that a run may delete or replace, and for files that are gone.
  bool is_lasting = true;
  bool is_checked = false;  // Whether the stored values have been compared with the shards.
};

/// The other places that have a parameter's present values. Whoever loads or adopts the parameter
/// sets them, and the parameter gives them up when its values change.
struct Provenance {
  void give_up(const std::function<std::string()>& label) {
    origin.reset();
    const auto former = std::exchange(former_storage, std::nullopt);
    const auto storage = former ? former->lock() : nullptr;
    if (!storage) return;
    storage->release_data_and_set_meta_custom_data_ptr_error_msg_(text(
        "zeroshard: this tensor is a view of ", label(),
        " from before that parameter was sharded, and would keep the old values. Take the view "
        "where it is used, keep a clone, or build the model under ZeroInit."));
  }

  /// The files that the values were loaded from.
  std::optional<Origin> origin;
  /// Whether the last save of adapters found this frozen weight in none of its base's files.
  bool differs_from_base = false;
  /// The storage that the parameter had as an ordinary tensor. Views of that storage cannot follow
  /// the parameter, so after `give_up` any use of one is an error.
  std::optional<WeakStorage> former_storage;
};

}  // namespace zeroshard
