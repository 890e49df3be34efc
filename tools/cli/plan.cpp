#include <iostream>

#include <boost/format.hpp>

#include "display.h"
#include "expert_model.h"
#include "fit.h"

namespace zeroshard::cli {
namespace {

/// One row of the table, which keeps the optimizer and the quantization of `chosen`.
std::optional<json::object> row_for(const Census& census, const Setting& chosen, int stage,
                                    bool mixed, std::string_view offload) {
  json::object zero{{"stage", stage}};
  if (offload != "none")
    zero[offload == "optimizer" ? "offload_optimizer" : "offload_param"] = {{"device", "cpu"}};
  const json::object config{
      {"zero_optimization", zero},
      {"bf16", {{"enabled", mixed}}},
      {"expert_parallel", {{"enabled", true}, {"autoep_size", chosen.plan.expert_size}}}};
  TrainingPlan plan =
      make_plan(Config::from_json(json::serialize(config)).settings(), {}, chosen.data_ranks);
  // Leave out the rows in which the plan ignores the offload of parameters.
  if (!plan.ignored.empty()) return std::nullopt;
  plan.optimizer = chosen.plan.optimizer;
  plan.quantize_frozen = chosen.plan.quantize_frozen;
  const ModelState state = predict_state(census, plan);
  return json::object{{"stage", stage},
                      {"precision", mixed ? "16-bit" : "fp32"},
                      {"offload", offload},
                      {"weight_bytes", state.weights},
                      {"gradient_bytes", state.gradients},
                      {"optimizer_bytes", state.optimizer},
                      {"device_bytes", state.in(Tier::kDevice)},
                      {"host_bytes", state.in(Tier::kHost)}};
}

json::array table_for(const Census& census, const Setting& chosen) {
  json::array rows;
  for (int stage = 0; stage <= 3; ++stage) {
    for (const bool mixed : {false, true}) {
      for (const std::string_view offload : {"none", "optimizer", "parameters"}) {
        if (const auto row = row_for(census, chosen, stage, mixed, offload)) rows.push_back(*row);
      }
    }
  }
  return rows;
}

void print_table(const json::array& rows) {
  boost::format line("%-7s%-11s%-12s%12s%12s%12s%12s%12s\n");
  std::cout << line % "Stage" % "Precision" % "Offload" % "Weights" % "Gradients" % "Optimizer" %
                   "On device" % "On host";
  for (const json::value& row : rows) {
    line % row.at("stage") % row.at("precision").as_string().c_str() %
        row.at("offload").as_string().c_str();
    for (const char* key :
         {"weight_bytes", "gradient_bytes", "optimizer_bytes", "device_bytes", "host_bytes"}) {
      line % (row.at(key) == 0 ? "-" : in_units(row.at(key).as_int64()));
    }
    std::cout << line;
  }
}

struct PlanFlags : SettingFlags {
  std::string name;
  int ranks = 1;
  int tensor_size = 1;
  OptionalText device;
  bool as_json = false;
};

Census census_of(const PlanFlags& flags) {
  const models::ModelConfig model = model_config_of(flags.name);
  const std::optional<Census> mixture = census_of_experts(model, flags);
  if (mixture && flags.tensor_size > 1)
    throw CLI::ValidationError("--tp is for the built-in models. For experts, give --ep");
  const int degree = flags.config().settings().expert_size.value_or(1);
  if (degree > 1 && (!mixture || mixture->experts % degree != 0)) {
    fail("the expert-parallel degree is ", degree, ", but ", flags.name, " has ",
         mixture ? mixture->experts : 0, " experts in a layer. Choose a degree that divides them.");
  }
  return mixture ? *mixture : Census::take(model, Mesh({flags.tensor_size}), at::kCPU, flags);
}

void run_plan(PlanFlags flags) {
  check_degree(flags.tensor_size, flags.ranks);
  const int data_ranks = flags.ranks / flags.tensor_size;
  // The last tensor-parallel rank has the largest slices.
  rehearse(flags.tensor_size - 1, flags.tensor_size);
  const Census census = census_of(flags);
  const Config config = flags.config();
  // Where `train` would refuse its default batch of 8 sequences, take the next size that it
  // accepts.
  if (!flags.automatic.batch_size && !flags.automatic.micro_batch_size &&
      !config.settings().batch && !config.settings().micro_batch)
    flags.automatic.batch_size = round_up(
        8, std::max(1, data_ranks / config.settings().sequences.parallel_size.value_or(1)));
  AutoValues automatic = flags.automatic_values(config, data_ranks);
  automatic.total_steps = 1;
  if (!config.settings().learning_rate)
    automatic.learning_rate = automatic.learning_rate.value_or(1e-3);
  const Setting setting = setting_of(flags, automatic, census, data_ranks,
                                     flags.device ? flags.device == "cpu" : device().is_cpu());
  const Peak peak = predict_peak(census, setting);
  const int64_t generation = predict_kept_in_generation(census, setting, flags.memory);
  const auto fastest =
      flags.memory ? fastest_within({*flags.memory}, flags, setting, census) : std::nullopt;
  if (flags.memory && !fastest) fail(advice_for({*flags.memory}, flags, setting, census));
  std::optional<Setting> longest;
  if (flags.memory && census.positions > 0) {
    longest = setting;
    longest->plan.micro_batch = 1;
    longest->length = longest_within({*flags.memory}, *longest, census);
    if (longest->length == 0) longest.reset();
  }

  if (flags.as_json) {
    json::object report{{"parameters", census.unsplit_elements},
                        {"largest_parameter",
                         std::ranges::max(census.parameters, {}, &Census::Parameter::numel).numel},
                        {"ranks", flags.ranks},
                        {"plans", table_for(census, setting)},
                        {"peak", peak.to_json()},
                        {"generation_bytes", generation}};
    if (census.experts > 0)
      report["recommended_expert_size"] = recommend_expert_size(census, setting);
    if (longest) {
      report["longest"] = {{"tokens", longest->length},
                           {"peak", predict_peak(census, *longest).to_json()}};
    }
    if (fastest) {
      report["fastest"] = {{"flags", fastest->flags},
                           {"config", fastest->config},
                           {"activation_checkpointing", fastest->recomputes},
                           {"peak", fastest->peak.to_json()}};
    }
    std::cout << pretty_json(report);
    return;
  }
  std::cout << flags.name << " has " << census.unsplit_elements << " parameters. Each of "
            << flags.ranks << " ranks holds this model state:\n\n";
  print_table(table_for(census, setting));
  std::cout << "\nAt stage " << setting.plan.stage << " on "
            << (setting.on_cpu ? "the CPU" : "a GPU")
            << (census.positions > 0
                    ? text(", with micro-batches of ", setting.plan.micro_batch.value_or(1), " x ",
                           setting.length, " tokens")
                    : ", without the activations, which are known only for language models")
            << ", a rank peaks at\n"
            << peak.describe() << ".\n";
  if (census.experts > 0) {
    std::cout << "For its " << census.experts << " experts, the least is sent with --ep "
              << recommend_expert_size(census, setting)
              << ", which is \"expert_parallel.autoep_size\" in a config.\n";
  }
  if (generation > 0)
    std::cout << "Generation keeps up to " << in_units(generation)
              << " of whole weights beside the model state.\n";
  if (longest) {
    std::cout << "\nWith this setting and one sequence in a micro-batch, the longest that fits in "
              << in_units(*flags.memory) << " has " << longest->length << " tokens.\nIt peaks at "
              << predict_peak(census, *longest).describe() << ".\n";
    if (longest->length > census.positions)
      std::cout << "The model's config allows " << census.positions << " positions.\n";
  }
  if (!fastest) return;
  std::cout << "\nThe fastest setting within " << in_units(*flags.memory)
            << " adds these flags to yours, or replaces them:\n"
            << fastest->flags << "\nIt peaks at " << fastest->peak.describe() << ".\nAs a config"
            << (fastest->recomputes ? ", to which you must add activation checkpointing" : "")
            << ":\n"
            << pretty_json(fastest->config);
}

}  // namespace

void add_plan(CLI::App& app) {
  auto* command = app.add_subcommand("plan", "Predict each rank's memory, and allocate nothing");
  command->footer(
      "Example: zeroshard plan --model llama-8b -n 8 --precision bf16 --device cuda --memory 80GB");
  const auto flags = std::make_shared<PlanFlags>();
  command
      ->add_option("--model", flags->name,
                   "A preset, a config.json, or a Hugging Face folder or cached model")
      ->required();
  command->add_option("-n,--ranks", flags->ranks, "The number of ranks to plan for")
      ->capture_default_str()
      ->transform(at_least(1));
  command->add_option("--tp", flags->tensor_size, "The tensor-parallel degree")
      ->capture_default_str()
      ->transform(at_least(1));
  command->add_option("--ep", flags->expert_size, "The expert-parallel degree")
      ->transform(at_least(1));
  flags->add_weight_flags(*command);
  flags->add_training_flags(*command);
  command
      ->add_option<OptionalText, std::string>("--device", flags->device,
                                              "What to plan for (default: what this host has)")
      ->transform(CLI::IsMember({"cpu", "cuda"}, CLI::ignore_case));
  command->add_flag("--json", flags->as_json, "Print JSON");
  command->callback([flags] { run_plan(*flags); });
}

}  // namespace zeroshard::cli
