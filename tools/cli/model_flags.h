#pragma once

#include <zeroshard/models.h>
#include <zeroshard/zeroshard.h>

#include "command.h"

namespace zeroshard::cli {

/// The config of `--model`: a preset's name, a config.json, or a folder or cached model.
models::ModelConfig model_config_of(const std::string& model);

at::ScalarType dtype_named(const std::string& name, const char* flag);

/// Throws unless `--tp` suits the number of ranks.
void check_degree(int tensor_size, int ranks);

/// Makes this process play one rank with no peers. Call it before anything asks for the rank.
void rehearse(int rank, int ranks);
bool rehearsing();
/// Whether this is the one process that prints results.
bool speaks();

/// The flags of the commands that build a model on several ranks.
struct ModelFlags {
  explicit ModelFlags(Arguments& arguments);

  /// Starts the other ranks if `-n` asks for them, and reads the config.
  Config start(const Arguments& arguments) const;
  std::optional<at::ScalarType> precision() const;
  /// Collective. Builds the model as shards. It has its weights if it has any and they are wanted.
  std::shared_ptr<models::Model> build(const Config& config, bool with_weights = true) const;

  std::string model;
  std::optional<int> ranks;
  int tensor_size = 1;
  std::optional<int> rehearsed_rank;
  std::optional<std::string> config_file;
  std::optional<std::string> precision_name;
  uint64_t seed = 0;
};

/// Prints what this rank holds of the model's weights.
void print_share(const models::Model& model);

/// Throws unless the model's tokens are bytes. `what` is the text that was given.
void require_byte_vocabulary(const models::LanguageModel& model, const std::string& what);

}  // namespace zeroshard::cli
