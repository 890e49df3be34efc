// Building, loading and saving models by their `model_type`.

#include <iostream>

#include <zeroshard/models/vision.h>

#include "base/fail.h"
#include "fields.h"
#include "formats/model_files.h"

namespace zeroshard::models {
namespace {

/// Calls `build`, in a new ZeroInit scope if the options ask for one, and then freezes the model if
/// `options.frozen` is set.
template <typename Build>
auto in_scope(const BuildOptions& options, const Build& build) {
  std::optional<ZeroInit> scope;
  if (options.config) {
    scope.emplace(*options.config, options.init);
  } else if (options.init.mesh || options.init.device || options.init.dtype) {
    scope.emplace(options.init);
  }
  auto model = build();
  if (!options.frozen) return model;
  for (const torch::Tensor& parameter : model->parameters()) {
    // A scope recognizes parameters by `requires_grad`. Call `info` before clearing that flag, so
    // that the frozen parameter is still sharded.
    info(parameter);
    parameter.set_requires_grad(false);
  }
  return model;
}

std::shared_ptr<Model> compose(const Fields& in, const BuildOptions& options) {
  const auto half = [&](const char* key, const char* type, const char* changes) {
    const ModelConfig config = in.section(key);
    if (const Fields fields(config); fields.word("model_type", "") != type) {
      fields.refuse("model_type", text("The ", key, " must be of type ", type, "."));
    }
    return from_config(config.with(changes), {.config = options.config});
  };
  const auto token = [&](const char* key) {
    return in.has(key) ? std::optional(static_cast<int64_t>(in.number(key, 0, 1e9))) : std::nullopt;
  };
  const auto encoder = as<Vit>(half("encoder", "vit", R"({"architectures": []})"));
  const auto decoder = as<Gpt2>(half("decoder", "gpt2", "{}"));
  return std::make_shared<VisionEncoderDecoder>(encoder, decoder, token("decoder_start_token_id"),
                                                token("pad_token_id"));
}

std::shared_ptr<Model> construct(const ModelConfig& config, const BuildOptions& options) {
  const Fields in(config);
  const std::string type = in.word("model_type", "");
  if (in.has("quantization_config"))
    in.refuse(
        "quantization_config",
        "Give a folder of unquantized weights, or of weights that bitsandbytes has quantized.");
  if (type == "gpt2") return std::make_shared<Gpt2>(config);
  if (type == "llama") return std::make_shared<Llama>(config);
  if (type == "vision-encoder-decoder") return compose(in, options);
  if (type != "vit") {
    in.refuse("model_type",
              "That architecture is unknown: zeroshard has gpt2, llama, vit and "
              "vision-encoder-decoder. For another, write the module and call zs::load_weights.");
  }
  const bool classifies =
      in.has("architectures") &&
      json::serialize(in.root.at("architectures")).find("ForImageClassification") !=
          std::string::npos;
  if (classifies) return std::make_shared<VitClassifier>(config);
  return std::make_shared<Vit>(config);
}

void print_report(const std::filesystem::path& source, const LoadReport& report) {
  const auto print = [&](const std::vector<std::string>& names, const char* what) {
    if (rank() == 0 && !names.empty())
      std::cerr << text("zeroshard: ", source, what, listing(names), ".\n");
  };
  print(report.missing, " lacks these, which start from random values: ");
  print(report.mismatched, " has other shapes for these, which start from random values: ");
  print(report.unexpected, " also has these, which the model does not use: ");
}

std::shared_ptr<Model> load_model(const std::filesystem::path& source,
                                  const PretrainedOptions& options, const char* changes) {
  if (std::filesystem::is_regular_file(source)) {
    fail(source, " is a file. Give the folder that holds the weights and their config.json.");
  }
  const auto model = from_config(
      ModelConfig::from_file(source).with(options.config_changes).with(changes), options.build);
  const LoadReport report =
      load_weights(model, source,
                   {.allow_missing = true,
                    .allow_mismatched = options.allow_mismatched,
                    .rename = [&](const std::string& saved) { return model->name_of_saved(saved); },
                    .progress = options.progress,
                    .lazy = options.lazy});
  model->loaded_from = fs::absolute(locate_model(source));
  if (options.report != nullptr) {
    *options.report = report;
  } else {
    print_report(source, report);
  }
  return model;
}

}  // namespace

std::shared_ptr<Model> from_config(const ModelConfig& config, const BuildOptions& options) {
  return in_scope(options, [&] { return construct(config, options); });
}

std::shared_ptr<Model> from_pretrained(const std::filesystem::path& source,
                                       const PretrainedOptions& options) {
  return load_model(source, options, "{}");
}

std::shared_ptr<VisionEncoderDecoder> VisionEncoderDecoder::from_pretrained(
    const std::filesystem::path& encoder, const std::filesystem::path& decoder,
    const ComposeOptions& options) {
  const auto inherit = [&](PretrainedOptions child) {
    if (!child.build.config) child.build.config = options.build.config;
    return child;
  };
  return in_scope(options.build, [&] {
    const auto vit =
        models::as<Vit>(load_model(encoder, inherit(options.encoder), R"({"architectures": []})"));
    const auto gpt2 = models::as<Gpt2>(
        load_model(decoder, inherit(options.decoder), R"({"add_cross_attention": true})"));
    return std::make_shared<VisionEncoderDecoder>(vit, gpt2, options.start_token,
                                                  options.pad_token);
  });
}

void save_pretrained(Model& model, const std::filesystem::path& folder,
                     const ConsolidateOptions& options) {
  ConsolidateOptions complete = options;
  if (options.base.empty() && fs::exists(model.loaded_from)) complete.base = model.loaded_from;
  save_weights(model, folder / "", model.config().json(), complete);
}

}  // namespace zeroshard::models
