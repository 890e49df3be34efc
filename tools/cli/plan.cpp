#include "config/plan.h"

#include <iostream>
#include <set>

#include <boost/format.hpp>

#include "base/json.h"
#include "base/ranges.h"
#include "display.h"
#include "model_flags.h"

namespace zeroshard::cli {
namespace {

/// Elements of all parameters together, on the rank that holds the most.
struct Counts {
  int64_t unsplit = 0;
  int64_t whole = 0;
  int64_t chunks = 0;
  int64_t largest = 0;
};

/// The plan for one row of the table.
TrainingPlan plan_for(int stage, bool mixed, std::string_view offload, int data_ranks) {
  json::object zero{{"stage", stage}};
  if (offload != "none")
    zero[offload == "optimizer" ? "offload_optimizer" : "offload_param"] = {{"device", "cpu"}};
  const json::object config{{"zero_optimization", zero}, {"bf16", {{"enabled", mixed}}}};
  return make_plan(Config::from_json(json::serialize(config)).settings(), {}, data_ranks);
}

/// The bytes of weights, gradients and Adam's state on one rank, while gradients are accumulated.
json::object predict(const Counts& counts, const TrainingPlan& plan, std::string_view offload) {
  const auto width = static_cast<int64_t>(at::elementSize(plan.compute_dtype));
  const auto master_width =
      static_cast<int64_t>(at::elementSize(plan.master_dtype(plan.compute_dtype)));
  const int64_t own = plan.shard_size == 1 ? counts.whole : counts.chunks;
  const bool optimizer_on_host = plan.optimizer_tier == Tier::kHost;

  const int64_t weights = width * (plan.reshard_weights ? own : counts.whole);
  const int64_t unreduced = plan.reduce_every_micro_batch ? 0 : master_width * counts.whole;
  const int64_t reduced =
      plan.reduce_every_micro_batch || optimizer_on_host ? master_width * own : 0;
  // Adam has two moments.
  const int64_t optimizer = master_width * own * (plan.needs_master(plan.compute_dtype) ? 3 : 2);
  const int64_t host = (optimizer_on_host ? optimizer + reduced : 0) +
                       (plan.weight_tier == Tier::kHost ? weights : 0);
  return {{"stage", plan.stage},
          {"precision", width == 2 ? "16-bit" : "fp32"},
          {"offload", offload},
          {"weight_bytes", weights},
          {"gradient_bytes", unreduced + reduced},
          {"optimizer_bytes", optimizer},
          {"device_bytes", weights + unreduced + reduced + optimizer - host},
          {"host_bytes", host}};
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

struct PlanFlags {
  std::string name;
  int ranks = 1;
  int tensor_size = 1;
  bool as_json = false;
};

void run_plan(const PlanFlags& flags) {
  const auto& [name, ranks, tensor_size, as_json] = flags;
  check_degree(tensor_size, ranks);

  // The last tensor-parallel rank has the largest slices.
  rehearse(tensor_size - 1, tensor_size);
  const auto model = models::from_config(
      model_config_of(name), {.init = {.mesh = Mesh({tensor_size}), .device = at::kCPU}});
  Counts counts;
  std::set<const void*> seen;
  for (const at::Tensor& parameter : model->parameters()) {
    if (!seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
    const auto sharded = info(parameter);
    counts.unsplit += sharded ? element_count(sharded->unsplit_shape) : parameter.numel();
    counts.whole += parameter.numel();
    counts.chunks += Partition::of(parameter.sizes(), ranks / tensor_size).chunk;
    counts.largest = std::max(counts.largest, parameter.numel());
  }
  json::array rows;
  for (int stage = 0; stage <= 3; ++stage) {
    for (const bool mixed : {false, true}) {
      for (const std::string_view offload : {"none", "optimizer", "parameters"}) {
        const TrainingPlan plan = plan_for(stage, mixed, offload, ranks / tensor_size);
        // Leave out the rows in which the plan ignores the offload of parameters.
        if (plan.ignored.empty()) rows.push_back(predict(counts, plan, offload));
      }
    }
  }
  if (as_json) {
    std::cout << pretty_json(json::object{{"parameters", counts.unsplit},
                                          {"largest_parameter", counts.largest},
                                          {"ranks", ranks},
                                          {"plans", rows}});
    return;
  }
  std::cout << name << " has " << counts.unsplit << " parameters. Each of " << ranks
            << " ranks holds, with Adam:\n\n";
  print_table(rows);
  std::cout << "\nActivations come on top, and so does a whole copy of each parameter in use and "
               "of its gradient.\n"
            << "The largest parameter takes " << in_units(2 * counts.largest) << " in 16 bits.\n";
}

}  // namespace

void add_plan(CLI::App& app) {
  auto* command = app.add_subcommand("plan", "Predict each rank's memory, and allocate nothing");
  command->footer("Example: zeroshard plan --model llama-405b -n 512");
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
  command->add_flag("--json", flags->as_json, "Print JSON");
  command->callback([flags] { run_plan(*flags); });
}

}  // namespace zeroshard::cli
