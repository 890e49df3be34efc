#pragma once

#include <optional>

#include <c10/core/ScalarType.h>

#include "base/file.h"
#include "base/json.h"
#include "base/split.h"

namespace zeroshard {

/// A checkpoint's table of contents. docs/checkpoint-format.md describes the format.
struct Manifest {
  static constexpr int kVersion = 1;
  static constexpr const char* kFileName = "manifest.json";
  static constexpr int64_t kMostBytes = int64_t{256} << 20;
  static constexpr int64_t kBlockBytes = int64_t{1} << 20;

  enum class Role : uint8_t { kParameter, kBuffer, kOptimizer };
  /// What a file holds. A rank's own buffers and random state are for that rank alone.
  enum class Content : uint8_t { kWeights, kOptimizer, kRank };

  struct Tensor {
    std::string name;
    Role role = Role::kParameter;
    at::ScalarType dtype = at::kFloat;
    Shape shape;
    // Each slice is cut into `shards` runs of `chunk` elements, and each of those among the
    // replicas into runs of `share`.
    int64_t chunk = 0;
    int64_t share = 0;
    int shards = 1;
    std::optional<Split> split;
    std::vector<std::string> aliases;
    std::optional<double> value;  // Of a scalar of the optimizer.
  };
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
  /// The ranks that wrote this range of the tensor.
  std::vector<int64_t> writers(const Tensor& tensor, Range range) const;

  int64_t sequence = 0;  // Orders the checkpoints of one folder.
  int world_size = 1;
  int tensor_size = 1;
  json::object training;  // The engine's counters and settings. Empty if there was no engine.
  json::value user_state;
  std::string model_config;
  std::vector<Tensor> tensors;
  std::vector<Part> files;
};

json::value to_json(const Manifest::Part& part);
Manifest::Part part_from_json(const json::value& value);

/// 16 hexadecimal digits.
std::string to_hex(uint64_t value);

}  // namespace zeroshard
