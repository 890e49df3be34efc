#pragma once

#include <zeroshard/models.h>
#include <zeroshard/zeroshard.h>

#include "base/file.h"
#include "command.h"

namespace zeroshard::cli {

/// The config of `--model`: a preset's name, a config.json, or a folder or cached model.
models::ModelConfig model_config_of(const std::string& model);

at::ScalarType dtype_named(const std::string& name, const char* flag);

/// Throws unless `--tp` divides the number of ranks.
void check_degree(int tensor_size, int ranks);

/// Makes this process play one rank with no peers. Call this before `rank()` or `world_size()`.
void rehearse(int rank, int ranks);
bool rehearsing();
/// Whether this is the one process that prints results.
bool speaks();

/// The flags of the commands that build a model on several ranks.
struct ModelFlags {
  void add_to(CLI::App& command);

  /// Starts the other ranks if `-n` asks for them, and reads the config.
  Config start() const;
  std::optional<at::ScalarType> precision() const;
  /// The folder with the config and the tokenizer of `--model`. Nullopt if `--model` names no saved
  /// weights.
  std::optional<fs::path> model_folder() const;

  enum class Use : uint8_t { kRun, kTrain, kResume };
  /// Collective. Builds the model as shards, and loads the weights that `--model` names, if any.
  /// For `kResume` nothing is loaded, and for `kRun` the model is frozen.
  std::shared_ptr<models::Model> build(const Config& config, Use use) const;

  std::string model;
  std::optional<int> ranks;
  int tensor_size = 1;
  std::optional<int> rehearsed_rank;
  std::optional<std::string> config_file;
  std::optional<std::string> precision_name;
  uint64_t seed = 0;
  bool is_rank = false;
};

/// Prints what this rank holds of the model's weights.
void print_share(const models::Model& model);

/// Throws unless the model's tokens are bytes. `what` names the flag or file that holds the text.
void require_byte_vocabulary(const models::LanguageModel& model, const std::string& what);

}  // namespace zeroshard::cli
