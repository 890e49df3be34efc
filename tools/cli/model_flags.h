#pragma once

#include <zeroshard/models.h>
#include <zeroshard/zeroshard.h>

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
  /// Collective. Builds the model as shards. If `with_weights` is true and `--model` names saved
  /// weights, loads those weights. Otherwise the weights are random.
  std::shared_ptr<models::Model> build(const Config& config, bool with_weights = true) const;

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
