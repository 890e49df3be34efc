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

/// A Hugging Face config.json.
class ZEROSHARD_API ModelConfig {
 public:
  static ModelConfig from_json(std::string_view text, std::string origin = "the model's config");
  /// A config file, or anything with one that `zs::load_weights` takes.
  static ModelConfig from_file(const std::filesystem::path& source);
  static ModelConfig preset(std::string_view name);
  static std::vector<std::string> preset_names();

  /// A copy in which the keys of the JSON object `changes` are replaced.
  ModelConfig with(std::string_view changes) const;
  const std::string& json() const { return json_; }
  /// Where it came from, for error messages.
  const std::string& origin() const { return origin_; }

 private:
  ModelConfig(std::string json, std::string origin)
      : json_(std::move(json)), origin_(std::move(origin)) {}

  std::string json_;
  std::string origin_;
};

/// An ordinary module whose parameters have the names that Hugging Face's have on disk.
class ZEROSHARD_API Model : public torch::nn::Module {
 public:
  const ModelConfig& config() const { return config_; }
  /// Recomputes each block in backward rather than keeping its activations.
  virtual void set_activation_checkpointing(bool enabled) { recomputes_ = enabled; }
  /// Internal. This model's name for a tensor in a file, or nothing for one that it has no use for.
  virtual std::string name_of_saved(const std::string& saved) const = 0;

 protected:
  // Internal.
  explicit Model(ModelConfig config) : config_(std::move(config)) {}
  bool recomputes() const { return recomputes_; }

 private:
  ModelConfig config_;
  bool recomputes_ = false;
};

/// With a `config` or any of `init`, the model is built in a ZeroInit scope of its own. Otherwise
/// it joins the caller's scope, and outside any it is an ordinary model.
struct BuildOptions {
  std::optional<Config> config;
  InitOptions init;
  bool frozen = false;
};

struct PretrainedOptions {
  BuildOptions build;
  /// A JSON object of keys that replace those of config.json.
  std::string config_changes = "{}";
  /// Tensors whose shape differs get the model's own initialization, as missing ones always do.
  bool allow_mismatched = false;
  /// Receives the missing, unexpected and mismatched keys. Without it, rank 0 prints them.
  LoadReport* report = nullptr;
  Progress progress;
};

/// Builds the architecture that `model_type` names, with Hugging Face's random initialization.
ZEROSHARD_API std::shared_ptr<Model> from_config(const ModelConfig& config,
                                                 const BuildOptions& options = {});

/// Builds and loads from a Hugging Face folder, the local Hugging Face cache or a checkpoint.
/// Collective if the model is sharded.
ZEROSHARD_API std::shared_ptr<Model> from_pretrained(const std::filesystem::path& source,
                                                     const PretrainedOptions& options = {});

/// Writes a Hugging Face folder. Collective if the model is sharded.
ZEROSHARD_API void save_pretrained(Model& model, const std::filesystem::path& folder,
                                   const ConsolidateOptions& options = {});

/// The model as the class that the caller expects, or an error that says what it is.
template <typename M>
std::shared_ptr<M> as(const std::shared_ptr<Model>& model) {
  if (auto wanted = std::dynamic_pointer_cast<M>(model)) return wanted;
  throw Error(model->config().origin() + " describes a " + model->name() + ", but a " +
              c10::demangle_type<M>() + " is needed here. Choose another model.");
}

}  // namespace zeroshard::models
