#pragma once

#include <zeroshard/models/model.h>

#include "base/json.h"

namespace zeroshard::models {

/// Reads and validates the values in a model's config. For a key that is absent or null, a getter
/// returns `fallback`, for which callers pass Hugging Face's default.
class Fields {
 public:
  static constexpr int64_t kMostLayers = 4096;

  explicit Fields(const ModelConfig& config);

  bool has(std::string_view key) const { return find(key) != nullptr; }
  /// Returns an integer from 1 to `most`.
  int64_t size(std::string_view key, int64_t fallback, int64_t most = int64_t{1} << 24) const;
  /// Returns a number from 0 to `most`.
  double number(std::string_view key, double fallback, double most = 1e30) const;
  bool flag(std::string_view key, bool fallback) const;
  /// Returns a string value, converted to lower case.
  std::string word(std::string_view key, std::string_view fallback) const;
  /// Returns the nested object under `key`, which must be present.
  ModelConfig section(std::string_view key) const;
  /// Returns `total / parts`. If there is a remainder, throws an error that names both keys.
  int64_t divide(int64_t total, std::string_view total_key, int64_t parts,
                 std::string_view parts_key) const;

  /// Throws an error that shows the key and its value, followed by `remedy`.
  [[noreturn]] void refuse(std::string_view key, const std::string& remedy) const;

  json::object root;

 private:
  const json::value* find(std::string_view key) const;

  std::string origin_;
};

}  // namespace zeroshard::models
