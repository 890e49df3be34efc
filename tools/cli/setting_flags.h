#pragma once

#include <zeroshard/zeroshard.h>

#include "base/json.h"
#include "command.h"

namespace zeroshard::cli {

at::ScalarType dtype_named(const std::string& name, const char* flag);

/// Sets the value at a dotted path, such as "fp16.enabled", whatever letter case `config` uses.
/// Returns the value that was there, or null.
json::value set_key(json::object& config, const std::string& path, json::value value);

/// `--config`, and the flags that stand for its keys, so that a first run needs no file.
struct SettingFlags {
  /// Adds the flags that say how and where the weights are kept.
  void add_weight_flags(CLI::App& command);
  /// Adds those that matter only in training.
  void add_training_flags(CLI::App& command);

  /// The config with the flags' keys in it. Throws if the file contradicts a flag.
  json::object merged() const;
  Config config() const;
  std::optional<at::ScalarType> precision() const;
  /// The batch sizes and the precision that the flags give, with the default batch size if neither
  /// they nor the config give one.
  AutoValues automatic_values(const Config& config, int data_ranks) const;

  OptionalText config_file;
  OptionalText precision_name;
  OptionalText offload;
  OptionalText nvme_path;
  OptionalText quantize;

  std::optional<int> stage;
  std::optional<int> expert_size;
  OptionalText optimizer;
  OptionalText schedule;
  std::optional<double> weight_decay;
  std::optional<double> clipping;
  AutoValues automatic;
  std::optional<int64_t> length;
  bool recomputes = false;
  bool offloads_activations = false;
  bool tiles_loss = false;
  bool tiles_mlp = false;
  std::optional<int> sequence_size;
  std::optional<int64_t> lora_rank;
  LoraOptions lora;
  std::optional<int64_t> memory;
};

}  // namespace zeroshard::cli
