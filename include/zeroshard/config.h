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

/// Values for the keys that a config leaves out or gives as "auto". One that contradicts the config
/// is an error, except that the config's `total_num_steps` wins.
struct AutoValues {
  std::optional<double> learning_rate;
  std::optional<int64_t> batch_size;
  std::optional<int64_t> micro_batch_size;
  std::optional<int64_t> accumulation_steps;
  std::optional<int64_t> warmup_steps;
  std::optional<int64_t> total_steps;
  std::optional<c10::ScalarType> precision;  ///< kFloat, kBFloat16 or kHalf.
};

/// A DeepSpeed config, parsed and checked. Immutable and cheap to copy.
class ZEROSHARD_API Config {
 public:
  /// Stage 3, and the defaults otherwise. A file that names no stage gets DeepSpeed's, which is 0.
  Config();
  static Config from_file(const std::filesystem::path& path);
  static Config from_json(std::string_view text);

  /// Internal.
  const Settings& settings() const { return *settings_; }

 private:
  explicit Config(std::shared_ptr<const Settings> settings) : settings_(std::move(settings)) {}

  std::shared_ptr<const Settings> settings_;
};

}  // namespace zeroshard
