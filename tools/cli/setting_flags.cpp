#include "setting_flags.h"

#include <regex>

#include <boost/algorithm/string.hpp>

#include "config/plan.h"

namespace zeroshard::cli {
namespace {

CLI::Validator one_of(const std::vector<std::string>& words) {
  return CLI::IsMember(words, CLI::ignore_case);
}

/// A transform from a size such as "24GiB", "24G" or "7.5 GB" to bytes. Only "GB" and its like are
/// powers of 1000.
std::string to_bytes(std::string& word) {
  const std::string size = boost::to_lower_copy(word);
  std::smatch match;
  if (!std::regex_match(size, match, std::regex(R"((\d{1,6}(?:\.\d+)?) *([mgt])(ib|i|b)?)")))
    return text("give a size with a unit, such as 24GiB or 512MiB, not '", word, "'");
  const double unit =
      std::pow(match[3] == "b" ? 1000 : 1024, 2 + std::string("mgt").find(match[2]));
  word = text(static_cast<int64_t>(boost::lexical_cast<double>(match.str(1)) * unit));
  return "";
}

}  // namespace

at::ScalarType dtype_named(const std::string& name, const char* flag) {
  const std::map<std::string, at::ScalarType> known{
      {"fp32", at::kFloat},    {"bf16", at::kBFloat16},     {"fp16", at::kHalf},
      {"float32", at::kFloat}, {"bfloat16", at::kBFloat16}, {"float16", at::kHalf}};
  const auto found = known.find(boost::to_lower_copy(name));
  if (found == known.end()) throw CLI::ValidationError(text(flag, " must be fp32, bf16 or fp16"));
  return found->second;
}

json::value set_key(json::object& config, const std::string& path, json::value value) {
  const size_t dot = path.find('.');
  const std::string first = path.substr(0, dot);
  auto* found = std::ranges::find_if(
      config, [&](const auto& entry) { return boost::iequals(entry.key(), first); });
  json::value& place = found != config.end() ? found->value() : config[first];
  if (dot == std::string::npos) return std::exchange(place, std::move(value));
  return set_key(place.is_object() ? place.get_object() : place.emplace_object(),
                 path.substr(dot + 1), std::move(value));
}

void SettingFlags::add_weight_flags(CLI::App& command) {
  const auto add = [&](const char* name, OptionalText& value, const char* help) {
    return command.add_option<OptionalText, std::string>(name, value, help);
  };
  add("--config", config_file, "A DeepSpeed config (default: stage 3, AdamW)");
  add("--precision", precision_name, "fp32, bf16 or fp16, where the config leaves it open");
  add("--offload", offload, "What to keep in host memory, or under --nvme-path")
      ->transform(one_of({"none", "optimizer", "all"}));
  add("--nvme-path", nvme_path, "Offload to this folder on a local disk (by default, all)");
  add("--quantize", quantize, "Keep the frozen linear weights in 4 or 8 bits")
      ->transform(one_of({"none", "nf4", "int8", "stored"}));
}

void SettingFlags::add_training_flags(CLI::App& command) {
  const CLI::Validator whole = number<int64_t>();
  command.add_option("--stage", stage, "The ZeRO stage, from 0 to 3")
      ->transform(number<int>("from 0 to 3", [](int given) { return given >= 0 && given <= 3; }));
  command
      .add_option("--seq-len", length,
                  "Tokens in a sequence (default: the model's limit, up to 1024)")
      ->transform(at_least<int64_t>(1));
  command
      .add_option("--batch-size", automatic.batch_size,
                  "Sequences in a step, over all ranks (default: 8)")
      ->transform(whole);
  command
      .add_option("--micro-batch-size", automatic.micro_batch_size,
                  "Sequences that a rank takes at once")
      ->transform(whole);
  command
      .add_option<OptionalText, std::string>("--optimizer", optimizer,
                                             "AdamW (the default), Adam, AdamW8bit, SGD or Muon")
      ->transform(one_of({"AdamW", "AdamW8bit", "SGD"}));
  command.add_option("--lr", automatic.learning_rate, "The learning rate (default: 0.001)")
      ->transform(number<double>());
  command
      .add_option<OptionalText, std::string>("--schedule", schedule,
                                             "How the rate changes after the warm-up")
      ->transform(one_of({"constant", "linear", "cosine"}));
  command
      .add_option("--warmup-steps", automatic.warmup_steps,
                  "For --schedule, or the config's scheduler")
      ->transform(whole);
  command.add_option("--weight-decay", weight_decay, "The weight decay (default: 0)")
      ->transform(at_least(0.0));
  command
      .add_option("--clip", clipping, "The largest gradient norm, or 0 for no limit (default: 1)")
      ->transform(at_least(0.0));
  command.add_flag("--activation-checkpointing", recomputes, "Recompute each block in backward");
  command.add_flag("--offload-activations", offloads_activations,
                   "The same, with the blocks' inputs in host memory");
  command.add_flag("--tiled-loss", tiles_loss, "Compute the head and the loss a tile at a time");
  command.add_flag("--tiled-mlp", tiles_mlp, "Compute the MLPs and norms a tile at a time");
  command
      .add_option("--sp", sequence_size,
                  "The sequence-parallel degree: so many ranks divide each sequence")
      ->transform(at_least(1));
  auto* rank =
      command.add_option("--lora", lora_rank, "Freeze the model, and train adapters of this rank")
          ->transform(at_least<int64_t>(1));
  command.add_option("--lora-alpha", lora.alpha, "Scales the adapters (default: twice the rank)")
      ->transform(number<double>())
      ->needs(rank);
  command
      .add_option("--lora-dropout", lora.dropout, "Dropout on the adapters' inputs (default: 0)")
      ->transform(at_least(0.0))
      ->needs(rank);
  command
      .add_option_function<std::string>(
          "--lora-targets",
          [this](const std::string& list) {
            boost::split(lora.targets, list, boost::is_any_of(", "), boost::token_compress_on);
          },
          "The layers to adapt, such as q_proj,v_proj (default: all linear layers but the head)")
      ->needs(rank);
  command.add_option("--memory", memory, "The memory that each rank may use, such as 24GiB")
      ->transform(CLI::Validator(to_bytes, ""));
}

json::object SettingFlags::merged() const {
  json::object root = config_file ? read_relaxed_json(*config_file) : json::object();
  const auto set = [&](const char* flag, const std::string& path, const json::value& value) {
    const json::value earlier = set_key(root, path, value);
    const bool agrees = earlier.is_number() && value.is_number()
                            ? earlier.to_number<double>() == value.to_number<double>()
                            : boost::iequals(json::serialize(earlier), json::serialize(value));
    if (agrees || earlier.is_null() || boost::iequals(json::serialize(earlier), R"("auto")"))
      return;
    fail(config_file.value_or(""), ": \"", path, "\" is ", earlier, ", but ", flag, " asks for ",
         value, ". Remove the key, or drop the flag.");
  };
  if (stage || !config_file) set("--stage", "zero_optimization.stage", stage.value_or(3));
  if (nvme_path && offload == "none")
    throw CLI::ValidationError("--nvme-path needs another --offload than none");
  if (offload || nvme_path) {
    for (const std::string part : {"optimizer", "param"}) {
      const bool moves = offload.value_or("all") == "all" || offload == part;
      const std::string section = "zero_optimization.offload_" + part;
      set("--offload", section + ".device", !moves ? "none" : nvme_path ? "nvme" : "cpu");
      if (moves && nvme_path) set("--nvme-path", section + ".nvme_path", json::value(*nvme_path));
    }
  }
  if (expert_size) {
    set("--ep", "expert_parallel.enabled", true);
    set("--ep", "expert_parallel.autoep_size", *expert_size);
  }
  if (sequence_size) set("--sp", "sequence_parallel_size", *sequence_size);
  if (tiles_loss) set("--tiled-loss", "zeroshard.tiled_loss", true);
  if (tiles_mlp) set("--tiled-mlp", "zeroshard.tiled_mlp", true);
  if (offloads_activations) set("--offload-activations", "zeroshard.offload_activations", true);
  if (quantize) set("--quantize", "zeroshard.quantize_frozen", json::value(*quantize));
  if (optimizer) set("--optimizer", "optimizer.type", json::value(*optimizer));
  if (weight_decay) set("--weight-decay", "optimizer.params.weight_decay", *weight_decay);
  if (clipping) set("--clip", "gradient_clipping", *clipping);
  if (schedule) {
    set("--schedule", "scheduler.type",
        schedule == "constant" ? "WarmupLR"
        : schedule == "linear" ? "WarmupDecayLR"
                               : "WarmupCosineLR");
    const auto set_default = [&](const std::string& key, const json::value& value) {
      const json::value earlier = set_key(root, "scheduler.params." + key, value);
      if (!earlier.is_null()) set_key(root, "scheduler.params." + key, earlier);
    };
    set_default("warmup_type", "linear");
    set_default("warmup_num_steps", "auto");
    if (schedule == "linear") set_default("warmup_max_lr", "auto");
  }
  return root;
}

Config SettingFlags::config() const {
  // A config that is read from its file names that file in its errors.
  const Config given = config_file ? Config::from_file(*config_file) : Config();
  const json::object root = merged();
  const bool is_unchanged = config_file && root == read_relaxed_json(*config_file);
  Config config = is_unchanged ? given : Config::from_json(compact_json(root));
  const auto stated = config.settings().precision();
  if (precision() && stated && precision() != stated) {
    fail(given.settings().origin,
         " sets another precision than --precision. Drop the flag, or set "
         "\"fp16.enabled\" and \"bf16.enabled\" to \"auto\".");
  }
  if ((offload == "all" || (nvme_path && !offload)) && config.settings().stage.value_or(3) < 3)
    throw CLI::ValidationError("only stage 3 can offload the weights. Use --offload optimizer");
  return config;
}

std::optional<at::ScalarType> SettingFlags::precision() const {
  return precision_name ? std::optional(dtype_named(*precision_name, "--precision")) : std::nullopt;
}

AutoValues SettingFlags::automatic_values(const Config& config, int data_ranks) const {
  AutoValues values = automatic;
  values.precision = precision();
  const Settings& settings = config.settings();
  const int degree = settings.sequences.parallel_size.value_or(1);
  if (data_ranks % sequence_size.value_or(1) != 0) {
    throw CLI::ValidationError(
        text("--sp is ", degree, ", and must divide -n over --tp, which is ", data_ranks));
  }
  check_sequence_size(degree, data_ranks);
  data_ranks /= degree;
  const bool mentioned = settings.batch || settings.micro_batch ||
                         settings.automatic.contains("train_batch_size") ||
                         settings.automatic.contains("train_micro_batch_size_per_gpu");
  if (!mentioned && !values.batch_size && !values.micro_batch_size) values.batch_size = 8;
  if (values.batch_size.value_or(0) % data_ranks != 0) {
    fail("a batch of ", *values.batch_size, " sequences cannot be divided among ", data_ranks,
         " data-parallel ranks. Give a multiple of ", data_ranks, " as --batch-size.");
  }
  return values;
}

}  // namespace zeroshard::cli
