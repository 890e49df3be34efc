#include "model_flags.h"

#include <cstdlib>
#include <iostream>
#include <set>

#include <boost/algorithm/string.hpp>
#include <torch/utils.h>

#include "base/fail.h"
#include "base/notice.h"
#include "base/ranges.h"
#include "comm/environment.h"
#include "config/settings.h"
#include "display.h"
#include "formats/model_files.h"

namespace zeroshard::cli {
namespace {

using models::ModelConfig;

// A path wins over a preset of the same name.
bool is_preset(const std::string& model) {
  return !fs::exists(model) &&
         std::ranges::count(ModelConfig::preset_names(), boost::to_lower_copy(model)) > 0;
}

}  // namespace

ModelConfig model_config_of(const std::string& model) {
  if (is_preset(model)) return ModelConfig::preset(model);
  if (fs::is_regular_file(model) && fs::path(model).extension() == ".safetensors") {
    fail(model, " has weights but no config. Give a Hugging Face folder, which has both.");
  }
  try {
    return ModelConfig::from_file(model);
  } catch (const Error& error) {
    if (fs::exists(model)) throw;
    fail(error.what(), " The presets are: ", listing(ModelConfig::preset_names(), SIZE_MAX), ".");
  }
}

void check_degree(int tensor_size, int ranks) {
  if (ranks % tensor_size == 0) return;
  throw CLI::ValidationError(text("--tp is ", tensor_size,
                                  ", and must divide the number of ranks (-n), which is ", ranks));
}

void rehearse(int rank, int ranks) {
  ::setenv("ZEROSHARD_REHEARSE", text(rank, "/", ranks).c_str(), 1);
}
bool rehearsing() { return Environment::read().rehearses; }
bool speaks() { return rank() == 0 || rehearsing(); }

void ModelFlags::add_to(CLI::App& command) {
  command
      .add_option("--model", model,
                  "A preset, a config.json (random weights), or a Hugging Face folder, cached "
                  "model or checkpoint")
      ->required();
  command.add_option("-n,--ranks", ranks, "Ranks to start on this host")->transform(at_least(1));
  command
      .add_option("--tp", tensor_size, "The tensor-parallel degree: so many ranks split each layer")
      ->capture_default_str()
      ->transform(at_least(1));
  command
      .add_option("--rehearse", rehearsed_rank, "Play this rank of -n alone, and write no files")
      ->transform(at_least(0));
  add_weight_flags(command);
  command.add_option<OptionalText, std::string>(
      "--adapter", adapter_folder, "A folder of LoRA adapters for the model, as PEFT writes it");
  command.add_option("--seed", seed, "For weights, batches and sampling")
      ->capture_default_str()
      ->transform(number<uint64_t>());
  // The ranks that `-n` starts get this hidden flag, so that they can never start more ranks.
  command.add_flag("--is-rank", is_rank)->group("");
}

Config ModelFlags::start() const {
  // Read both configs before the ranks start, so that a mistake in either is reported only once.
  Config settings = config();
  model_config_of(model);
  check_degree(tensor_size, ranks.value_or(Environment::read().size));
  if (rehearsed_rank) {
    if (*rehearsed_rank >= ranks.value_or(0))
      throw CLI::ValidationError("--rehearse takes a rank below -n");
    rehearse(*rehearsed_rank, ranks.value_or(0));
  } else if (ranks) {
    relaunch_on(*ranks, is_rank);
  }
  return settings;
}

std::optional<fs::path> ModelFlags::model_folder() const {
  if (is_preset(model) || fs::is_regular_file(model)) return std::nullopt;
  return model_root(locate_model(model));
}

std::shared_ptr<models::Model> ModelFlags::build(const Config& config, Use use) const {
  torch::manual_seed(seed);
  const models::BuildOptions options{
      .config = config,
      .init = {.mesh = Mesh({tensor_size}), .dtype = precision()},
      .frozen = use == Use::kSave || use == Use::kRun || has_adapters()};
  std::shared_ptr<models::Model> built;
  if ((use == Use::kResume && !has_adapters()) || !model_folder()) {
    if (use != Use::kResume && is_preset(model) && speaks())
      print_notice(model,
                   " is a preset, so its weights are random. For trained weights, give a folder or "
                   "a cached model's full name.");
    built = models::from_config(model_config_of(model), options);
  } else {
    ProgressDisplay display("Loading", speaks());
    built = models::from_pretrained(
        model, {.build = options,
                .progress = [&](int64_t done, int64_t total) { display(done, total); },
                .lazy = use == Use::kSave});
  }
  if (lora_rank) add_lora(built, {*lora_rank, lora.alpha, lora.dropout, lora.targets});
  if (adapter_folder) load_lora(built, *adapter_folder);
  if (use == Use::kSave || use == Use::kRun) {
    for (const at::Tensor& parameter : built->parameters()) parameter.set_requires_grad(false);
  }
  return built;
}

void print_share(const models::Model& model) {
  int64_t elements = 0;
  int64_t whole = 0;
  int64_t own = 0;
  std::set<int64_t> seen;
  for (const at::Tensor& parameter : model.parameters()) {
    const auto found = info(parameter);
    if (!found || !seen.insert(found->id).second) continue;
    elements += element_count(found->unsplit_shape);
    whole += element_count(found->unsplit_shape) * parameter.element_size();
    own += found->bytes;
  }
  std::cout << text("Rank ", rank(), " of ", world_size(), " on ", device(), ": its shards take ",
                    in_units(own), " of the full model's ", in_units(whole), " (", elements,
                    " parameters)\n")
            << std::flush;
}

void require_byte_vocabulary(const models::LanguageModel& model, const std::string& what) {
  constexpr int64_t kLargestByteVocabulary = 512;
  if (model.vocabulary_size() <= kLargestByteVocabulary) return;
  fail(what, " is raw text, but the model has a vocabulary of ", model.vocabulary_size(),
       " tokens, and not of bytes. Turn the text into tokens with zeroshard-tokens.");
}

}  // namespace zeroshard::cli
