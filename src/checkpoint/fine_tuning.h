#pragma once

#include "formats/peft.h"

namespace zeroshard {

/// What a checkpoint of a mostly frozen model has beside its own tensors.
struct FineTuning {
  /// A frozen parameter that the checkpoint only names, because other files hold its values.
  struct BaseTensor {
    std::vector<std::string> names;
    Shape shape;
    std::string source;     // The folder or the file that holds the values.
    json::value formula;    // The tensor's name there, or a formula over the tensors there.
    uint64_t checksum = 0;  // The `additive_checksum` of the values.
    bool is_fp16 = false;   // Whether the values were rounded to fp16 before the checksum.
  };

  static FineTuning from_json(const json::value& value);
  json::object to_json() const;
  bool empty() const { return base.empty() && adapters.empty() && quantization.empty(); }
  /// The oldest version of the format that can hold all this.
  int version() const;

  std::vector<BaseTensor> base;
  AdaptersByLayer adapters;
  std::vector<std::string> trained;  // The parameters that were not frozen, if there are adapters.
  std::vector<std::string> added;    // The frozen parameters that the base's files lack.
  std::string quantization;          // "nf4", "int8", or empty.
};

}  // namespace zeroshard
