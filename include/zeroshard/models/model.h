#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include <zeroshard/error.h>
#include <zeroshard/weights.h>
#include <zeroshard/zero_init.h>

namespace zeroshard::models {

/// Holds the contents of a Hugging Face config.json.
class ZEROSHARD_API ModelConfig {
 public:
  static ModelConfig from_json(std::string_view text, std::string origin = "the model's config");
  /// Reads a config file, or the config.json of any folder or model name that `zs::load_weights`
  /// accepts.
  static ModelConfig from_file(const std::filesystem::path& source);
  /// Returns a built-in config, such as "gpt2". `preset_names` lists the names.
  static ModelConfig preset(std::string_view name);
  static std::vector<std::string> preset_names();

  /// Returns a copy in which each top-level key of the JSON object `changes` is added or replaced.
  ModelConfig with(std::string_view changes) const;
  const std::string& json() const { return json_; }
  /// Returns a description of where the config came from, for use in error messages.
  const std::string& origin() const { return origin_; }

 private:
  ModelConfig(std::string json, std::string origin)
      : json_(std::move(json)), origin_(std::move(origin)) {}

  std::string json_;
  std::string origin_;
};

/// The base class of the built-in models. A Model is an ordinary module whose parameters have the
/// same names as in Hugging Face's weight files.
class ZEROSHARD_API Model : public torch::nn::Module {
 public:
  const ModelConfig& config() const { return config_; }
  /// If enabled, each transformer block is recomputed in backward instead of keeping its
  /// activations.
  virtual void set_activation_checkpointing(bool enabled) { recomputes_ = enabled; }
  /// Internal. Maps a tensor's name in a weight file to its name in this model. Returns an empty
  /// string for a tensor that should be skipped.
  virtual std::string name_of_saved(const std::string& saved) const = 0;
  /// Internal. The folder from which `from_pretrained` loaded the model, or an empty path.
  std::filesystem::path loaded_from;

 protected:
  // Internal.
  explicit Model(ModelConfig config) : config_(std::move(config)) {}
  bool recomputes() const { return recomputes_; }

 private:
  ModelConfig config_;
  bool recomputes_ = false;
};

/// Says how to build a model. If `config` or any member of `init` is set, the model is built in its
/// own ZeroInit scope. Otherwise the model is built in the caller's scope, and is not sharded if
/// the caller has no scope open.
struct BuildOptions {
  std::optional<Config> config;
  InitOptions init;
  /// If true, no parameter of the model requires grad.
  bool frozen = false;
};

struct PretrainedOptions {
  BuildOptions build;
  /// A JSON object of keys that replace those of config.json.
  std::string config_changes = "{}";
  /// If true, a tensor whose shape differs from the file's keeps the model's random initialization,
  /// as a missing tensor always does. Otherwise a different shape is an error.
  bool allow_mismatched = false;
  /// If not null, receives the missing, unexpected and mismatched keys. If null, rank 0 prints
  /// those keys.
  LoadReport* report = nullptr;
  Progress progress;
  /// As in `LoadWeightsOptions`.
  bool lazy = false;
};

/// Builds the architecture that `model_type` names, with Hugging Face's random initialization.
ZEROSHARD_API std::shared_ptr<Model> from_config(const ModelConfig& config,
                                                 const BuildOptions& options = {});

/// Builds a model and loads its weights from a Hugging Face folder, the local Hugging Face cache or
/// a checkpoint. The call is collective if the model is sharded.
ZEROSHARD_API std::shared_ptr<Model> from_pretrained(const std::filesystem::path& source,
                                                     const PretrainedOptions& options = {});

/// Writes the model's weights and config as a Hugging Face folder, with the tokenizer, chat
/// template and generation config of the folder from which the model was loaded. The call is
/// collective if the model is sharded.
ZEROSHARD_API void save_pretrained(Model& model, const std::filesystem::path& folder,
                                   const ConsolidateOptions& options = {});

/// Casts the model to the class `M`. If the model is of another class, throws an Error that names
/// both classes.
template <typename M>
std::shared_ptr<M> as(const std::shared_ptr<Model>& model) {
  if (auto wanted = std::dynamic_pointer_cast<M>(model)) return wanted;
  throw Error(model->config().origin() + " describes a " + model->name() + ", but a " +
              c10::demangle_type<M>() + " is needed here. Choose another model.");
}

}  // namespace zeroshard::models
