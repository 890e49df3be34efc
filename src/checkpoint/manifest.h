#pragma once

#include <optional>

#include <c10/core/ScalarType.h>

#include "base/file.h"
#include "base/json.h"
#include "base/split.h"
#include "checkpoint/fine_tuning.h"

namespace zeroshard {

/// A checkpoint's table of contents. docs/checkpoint-format.md describes the format.
struct Manifest {
  /// The newest version. A checkpoint is written as the oldest one that can hold it.
  static constexpr int kVersion = 3;
  static constexpr const char* kFileName = "manifest.json";
  static constexpr int64_t kMostBytes = int64_t{256} << 20;
  static constexpr int64_t kBlockBytes = int64_t{1} << 20;

  enum class Role : uint8_t { kParameter, kBuffer, kOptimizer };
  /// The kind of data in a file. A `kRank` file holds one rank's own buffers and random state,
  /// which only that rank loads.
  enum class Content : uint8_t { kWeights, kOptimizer, kRank };

  struct Tensor {
    std::string name;
    Role role = Role::kParameter;
    at::ScalarType dtype = at::kFloat;
    Shape shape;
    // These three members say which rank wrote which elements. The flattened tensor, or each of its
    // tensor-parallel slices, is divided into `shards` shards of `chunk` elements. If several
    // replicas hold the same shard, each replica writes `share` of the shard's elements.
    int64_t chunk = 0;
    int64_t share = 0;
    int shards = 1;
    /// Says how tensor parallelism split the tensor, if it did.
    std::optional<Split> split;
    std::vector<std::string> aliases;
    /// The value of a scalar in the optimizer state, such as a step count.
    std::optional<double> value;
    /// True for a buffer whose shape changed during training, or differed between the ranks. A load
    /// gives the model's buffer the saved shape.
    bool resizable = false;
    /// The rank that wrote all of the tensor, which an optimizer keeps whole on one rank.
    std::optional<int> writer;
  };
  /// Describes one data file of the checkpoint, and names the rank that wrote it.
  struct Part {
    std::string name;
    int rank = 0;
    Content content = Content::kWeights;
    int64_t bytes = 0;
    uint64_t header_checksum = 0;
  };

  static Manifest read(const fs::path& checkpoint);
  static Manifest parse(std::string source, const std::string& origin);
  std::string encode() const;
  /// Returns the ranks that wrote the elements in `range` of the flattened, unsplit tensor.
  std::vector<int64_t> writers(const Tensor& tensor, Range range) const;

  int version = 1;
  /// Orders the checkpoints of one folder: a later save has a higher number.
  int64_t sequence = 0;
  /// The tag under which the checkpoint was saved. A folder with another name is the user's own
  /// copy. Empty in older checkpoints.
  std::string tag;
  bool permanent = false;        // If true, `keep_last` spares the checkpoint.
  bool has_record = false;       // Whether rank 0's own state has a Record.
  bool has_extra_state = false;  // Whether each rank's own state has its modules' extra state.
  int world_size = 1;
  int tensor_size = 1;
  json::object training;  // The engine's counters and settings. Empty if there was no engine.
  json::value user_state;
  std::string model_config;
  std::vector<Tensor> tensors;
  std::vector<Part> files;
  FineTuning fine_tuning;
};

json::value to_json(const Manifest::Part& part);
Manifest::Part part_from_json(const json::value& value);

/// Formats `value` as 16 hexadecimal digits.
std::string to_hex(uint64_t value);

}  // namespace zeroshard
