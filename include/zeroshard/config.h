#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <c10/core/ScalarType.h>

#include <zeroshard/export.h>

namespace zeroshard {

struct Settings;

/// Supplies values for the keys that a config leaves out or sets to "auto". A value that
/// contradicts the config is an error. The exception is `total_steps`, which the config's
/// `total_num_steps` overrides.
struct AutoValues {
  std::optional<double> learning_rate;
  std::optional<int64_t> batch_size;
  std::optional<int64_t> micro_batch_size;
  std::optional<int64_t> accumulation_steps;
  std::optional<int64_t> warmup_steps;
  std::optional<int64_t> total_steps;
  std::optional<c10::ScalarType> precision;  ///< kFloat, kBFloat16 or kHalf.
};

/// A DeepSpeed config that has been parsed and validated. It is immutable and cheap to copy.
class ZEROSHARD_API Config {
 public:
  /// Creates a config with ZeRO stage 3 and default values for all other keys. If a file or JSON
  /// text names no stage, a sharded model trains at stage 3, and any other at stage 0.
  Config();
  /// A move copies, so a Config stays usable after it has been moved from.
  Config(const Config&) = default;
  Config& operator=(const Config&) = default;
  static Config from_file(const std::filesystem::path& path);
  static Config from_json(std::string_view text);

  /// Internal.
  const Settings& settings() const { return *settings_; }

 private:
  explicit Config(std::shared_ptr<const Settings> settings) : settings_(std::move(settings)) {}

  std::shared_ptr<const Settings> settings_;
};

}  // namespace zeroshard
