#pragma once

#include <zeroshard/models.h>
#include <zeroshard/zeroshard.h>

#include "base/file.h"
#include "setting_flags.h"

namespace zeroshard::cli {

/// The config of `--model`: a preset's name, a config.json, or a folder or cached model.
models::ModelConfig model_config_of(const std::string& model);

/// Throws unless `--tp` divides the number of ranks.
void check_degree(int tensor_size, int ranks);

/// Makes this process play one rank with no peers. Call this before `rank()` or `world_size()`.
void rehearse(int rank, int ranks);
bool rehearsing();
/// Whether this is the one process that prints results.
bool speaks();

/// The flags of the commands that build a model on several ranks.
struct ModelFlags : SettingFlags {
  void add_to(CLI::App& command);

  /// Starts the other ranks if `-n` asks for them, and reads the config.
  Config start() const;
  /// The folder with the config and the tokenizer of `--model`. Nullopt if `--model` names no saved
  /// weights.
  std::optional<fs::path> model_folder() const;

  enum class Use : uint8_t { kSave, kRun, kTrain, kResume };
  /// Collective. Builds the model as shards, and loads the weights that `--model` names, if any.
  /// Then adds the adapters that the flags ask for. For `kSave` and `kRun` the model is frozen. For
  /// `kSave` the weights are read only when they are needed, and for `kResume` only an adapter's
  /// base is loaded.
  std::shared_ptr<models::Model> build(const Config& config, Use use) const;

  bool has_adapters() const { return lora_rank || adapter_folder; }

  std::string model;
  std::optional<int> ranks;
  int tensor_size = 1;
  std::optional<int> rehearsed_rank;
  OptionalText adapter_folder;
  uint64_t seed = 0;
  bool is_rank = false;
};

/// Prints what this rank holds of the model's weights.
void print_share(const models::Model& model);

/// Throws unless the model's tokens are bytes. `what` names the flag or file that holds the text.
void require_byte_vocabulary(const models::LanguageModel& model, const std::string& what);

}  // namespace zeroshard::cli
