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

struct Placement {
  int stage;
  bool mixed;
  std::string_view offload;
};

/// Model state under Adam, with gradients being accumulated.
json::object predict(const Counts& counts, const Placement& placement) {
  const auto [stage, mixed, offload] = placement;
  const int64_t width = mixed ? 2 : 4;
  const int64_t own = stage == 0 ? counts.whole : counts.chunks;
  const bool offloaded = offload != "none";
  const bool uploads = offload == "optimizer";
  const int64_t weights = width * (stage == 3 ? own : counts.whole);
  const int64_t unsent = stage < 2 ? 4 * counts.whole : 0;
  const int64_t reduced = stage >= 2 || offloaded ? 4 * own : 0;
  const int64_t optimizer = own * (8 + (mixed || uploads ? 4 : 0));
  const int64_t host = offloaded ? optimizer + reduced + (uploads ? 0 : weights) : 0;
  const int64_t total = weights + unsent + reduced + optimizer;
  return {{"stage", stage},
          {"precision", mixed ? "16-bit" : "fp32"},
          {"offload", offload},
          {"weight_bytes", weights},
          {"gradient_bytes", unsent + reduced},
          {"optimizer_bytes", optimizer},
          {"device_bytes", total - host},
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
        if (stage == 3 || offload != "parameters")
          rows.push_back(predict(counts, {stage, mixed, offload}));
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
