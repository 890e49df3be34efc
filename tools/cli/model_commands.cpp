// The commands `init` and `generate`.

#include <charconv>
#include <iostream>
#include <ranges>

#include <boost/algorithm/string.hpp>
#include <boost/format.hpp>

#include "base/fail.h"
#include "base/json.h"
#include "config/settings.h"
#include "device/peak_memory.h"
#include "device/streams.h"
#include "display.h"
#include "run_folder.h"

namespace zeroshard::cli {
namespace {

std::vector<int64_t> parse_ids(const std::string& list) {
  std::vector<std::string> words;
  boost::split(words, list, boost::is_any_of(" ,[]\t\r\n"));
  std::erase(words, "");
  std::vector<int64_t> ids;
  for (const std::string& word : words) {
    const auto [end, error] =
        std::from_chars(word.data(), word.data() + word.size(), ids.emplace_back());
    if (error != std::errc() || *end != '\0')
      throw CLI::ValidationError(text("--ids has '", word, "', which is not a token ID"));
  }
  return ids;
}

/// As in `transformers`, a generation config replaces the model's config here.
std::vector<int64_t> stop_tokens(const models::Model& model,
                                 const std::optional<fs::path>& folder) {
  const bool has_own = folder && fs::exists(*folder / "generation_config.json");
  const json::object config = has_own ? read_relaxed_json(*folder / "generation_config.json")
                                      : json::parse(model.config().json()).as_object();
  const json::value* given = config.if_contains("eos_token_id");
  if (given == nullptr) return {};
  const auto listed =
      json::try_value_to<std::vector<int64_t>>(given->is_array() ? *given : json::array(1, *given));
  return listed ? *listed : std::vector<int64_t>();
}

/// Returns a stage 3 config that shards and offloads the weights as `settings` does. The other
/// settings, such as batch sizes, matter only in training and are left out.
Config placement_of(const Settings& settings) {
  json::object zero{{"stage", 3}};
  if (settings.shard_size) zero["mics_shard_size"] = *settings.shard_size;
  if (settings.offload_parameters == true) zero["offload_param"] = {{"device", "cpu"}};
  if (const auto& folder = settings.disk.weight_folder)
    zero["offload_param"] = {{"device", "nvme"}, {"nvme_path", folder->string()}};
  return Config::from_json(json::serialize(
      json::object{{"zero_optimization", zero},
                   {"zeroshard", {{"nvme_window_bytes", settings.disk.window_bytes}}}}));
}

struct InitFlags : ModelFlags {
  std::string out;
};

void run_init(const InitFlags& flags) {
  const std::string& out = flags.out;
  if (out.empty() && !flags.rehearsed_rank && !rehearsing()) throw CLI::RequiredError("--out");
  for (const auto& checkpoint : list_checkpoints(out)) {
    if (checkpoint.filename() != "step-0") fail(out, " already holds a run. Choose another --out.");
    std::error_code missing;
    if (fs::equivalent(flags.model, out, missing) ||
        fs::equivalent(flags.model, checkpoint, missing))
      fail("saving to ", out, " would overwrite the input ", checkpoint, ". Choose another --out.");
  }
  const Config config = flags.start();
  const auto claim = claim_folder(out);
  const int64_t bytes_before = peak_memory_bytes(device());
  const auto began = std::chrono::steady_clock::now();
  const auto model = flags.build(config, ModelFlags::Use::kSave);
  fs::path saved;
  if (rehearsing()) {
    shard(model);
    Fence(device()).block_host();
  } else {
    // The weights are computed or read as they are written, so no shard is ever in memory.
    copy_companions(flags, out);
    saved = save_checkpoint(model, out, {.model_config = model->config().json()});
  }
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
  print_share(*model);
  if (speaks()) {
    std::cout << boost::format("%s took %.2f s, and raised the peak of memory by %s\n") %
                     (rehearsing() ? "Building" : "Building and saving") % took.count() %
                     in_units(peak_memory_bytes(device()) - bytes_before);
  }
  if (speaks() && !rehearsing()) std::cout << "Saved " << saved.string() << '\n';
}

struct GenerateFlags : ModelFlags {
  std::vector<std::string> prompts;
  std::vector<std::string> ids;
  models::GenerateOptions options{.max_new_tokens = 200, .temperature = 0.8};
};

void run_generate(const GenerateFlags& flags) {
  const bool ids = !flags.ids.empty();
  std::vector<std::vector<int64_t>> prompts;
  prompts.reserve(flags.ids.size() + flags.prompts.size());
  for (const std::string& list : flags.ids) prompts.push_back(parse_ids(list));
  for (const std::string& prompt : flags.prompts) {
    prompts.emplace_back();
    for (const char byte : prompt) prompts.back().push_back(static_cast<uint8_t>(byte));
  }
  if (prompts.empty()) prompts = {{'\n'}};
  if (std::ranges::any_of(prompts, &std::vector<int64_t>::empty))
    throw CLI::ValidationError("the prompt is empty");

  const Config config = flags.start();
  const auto model = models::as<models::LanguageModel>(flags.build(config, ModelFlags::Use::kRun));
  if (!ids) require_byte_vocabulary(*model, "--prompt");
  for (const int64_t token : prompts | std::views::join) {
    if (token >= 0 && token < model->vocabulary_size()) continue;
    fail("the prompt has the token ", token, ", outside the model's vocabulary of ",
         model->vocabulary_size(), ".");
  }
  // The engine is needed only to prefetch weights. Frozen parameters get no optimizer state.
  const Engine engine(model, placement_of(config.settings()));
  models::GenerateOptions options = flags.options;
  options.seed = flags.seed;
  options.stop_tokens = stop_tokens(*model, flags.model_folder());
  const auto added = model->generate(prompts, options);
  for (size_t row = 0; row < prompts.size() && speaks(); ++row) {
    std::vector<int64_t>& tokens = prompts[row];
    tokens.insert(tokens.end(), added[row].begin(), added[row].end());
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (ids) std::cout << (i > 0 ? " " : "") << tokens[i];
      if (!ids && tokens[i] <= UINT8_MAX) std::cout << static_cast<char>(tokens[i]);
    }
    std::cout << '\n';
  }
}

}  // namespace

void add_init(CLI::App& app) {
  auto* command =
      app.add_subcommand("init", "Build or load a model as shards, and save a checkpoint");
  command->footer("Example: zeroshard init -n 2 --model llama-1b --out start");
  const auto flags = std::make_shared<InitFlags>();
  flags->add_to(*command);
  command->add_option("--out", flags->out, "The folder for the checkpoint");
  command->callback([flags] { run_init(*flags); });
}

void add_generate(CLI::App& app) {
  auto* command = app.add_subcommand("generate", "Sample from a language model");
  command->footer("Example: zeroshard generate --model run --prompt \"Once upon\"");
  const auto flags = std::make_shared<GenerateFlags>();
  flags->add_to(*command);
  add_repeatable(*command, "--prompt", flags->prompts,
                 "Text to continue, for a model whose tokens are bytes (default: a line break)");
  add_repeatable(*command, "--ids", flags->ids,
                 "Token IDs to continue, such as \"464 3290\". The output is then IDs too")
      ->excludes("--prompt");
  command->add_option("--max-new-tokens", flags->options.max_new_tokens, "The most tokens to add")
      ->capture_default_str()
      ->transform(at_least<int64_t>(0));
  command
      ->add_option("--temperature", flags->options.temperature,
                   "0 always picks the likeliest token")
      ->capture_default_str()
      ->transform(at_least(0.0));
  command->add_option("--top-k", flags->options.top_k, "Sample among this many tokens; 0 means all")
      ->capture_default_str()
      ->transform(at_least<int64_t>(0));
  command->callback([flags] { run_generate(*flags); });
}

}  // namespace zeroshard::cli
