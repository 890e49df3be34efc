#pragma once

#include "formats/peft.h"

namespace zeroshard {

/// What a checkpoint of a mostly frozen model has beside its own tensors. A manifest that has any
/// of this is of version 2.
struct FineTuning {
  /// A frozen parameter that the checkpoint only names, because other files hold its values.
  struct BaseTensor {
    std::vector<std::string> names;
    Shape shape;
    std::string source;       // The folder or the file that holds the values.
    std::string stored_name;  // The tensor's name there.
    uint64_t checksum = 0;    // The `additive_checksum` of the values.
    bool is_fp16 = false;     // Whether the values were rounded to fp16 before the checksum.
  };

  static FineTuning from_json(const json::value& value);
  json::object to_json() const;
  bool empty() const { return base.empty() && adapters.empty(); }

  std::vector<BaseTensor> base;
  AdaptersByLayer adapters;
  std::vector<std::string> trained;  // The parameters that were not frozen, if there are adapters.
};

}  // namespace zeroshard
