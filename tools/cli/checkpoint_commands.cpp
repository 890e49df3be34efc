// The commands `consolidate` and `inspect`.

#include <iostream>

#include <boost/algorithm/string/predicate.hpp>
#include <boost/format.hpp>

#include "base/fail.h"
#include "base/json.h"
#include "base/ranges.h"
#include "display.h"
#include "model_flags.h"
#include "stop_request.h"

namespace zeroshard::cli {
namespace {

void print_summary(const json::object& report) {
  const json::object& training = report.at("training").as_object();
  std::cout << report.at("path").as_string().c_str() << "\nFormat version " << report.at("version")
            << ", world size " << report.at("world_size");
  if (training.empty()) {
    std::cout << ", step 0, weights only\n\n";
  } else {
    std::cout << ", step " << training.at("steps") << ", stage " << training.at("stage")
              << ", precision " << training.at("precision").as_string().c_str() << ", optimizer "
              << training.at("optimizer").as_string().c_str() << "\n\n";
  }
  int64_t parameters = 0;
  for (const auto& [name, tensor] : report.at("tensors").as_object()) {
    if (tensor.at("role") == "optimizer") continue;
    const int64_t count = element_count(json::value_to<Shape>(tensor.at("shape")));
    const json::value* aliases = tensor.as_object().if_contains("aliases");
    if (tensor.at("role") == "parameter") parameters += count;
    std::cout << boost::format("%-56s %-5s %-16s %12d%s\n") % name %
                     tensor.at("dtype").as_string().c_str() % text(tensor.at("shape")) % count %
                     (aliases != nullptr ? text("  also ", *aliases) : "");
  }
  if (const json::value* tuning = report.if_contains("fine_tuning")) {
    const json::array& base = tuning->at("base").as_array();
    std::cout << '\n'
              << tuning->at("adapters").as_object().size() << " layers have LoRA adapters.\n";
    if (!base.empty())
      std::cout << base.size() << " frozen tensors are those of " << base.front().at("source")
                << ".\n";
  }
  std::map<std::string, int64_t> bytes;
  for (const json::value& file : report.at("files").as_array())
    bytes[file.at("content").as_string().c_str()] += file.at("bytes").as_int64();
  std::cout << '\n'
            << parameters << " parameters. " << report.at("files").as_array().size()
            << " files hold " << in_units(bytes["weights"]) << " of weights, "
            << in_units(bytes["optimizer"]) << " of optimizer state and " << in_units(bytes["rank"])
            << " of the ranks' own state.\n"
            << (report.at("verified").as_bool() ? "All checksums match.\n"
                                                : "The checksums were not verified.\n");
}

struct ConsolidateFlags {
  std::string checkpoint;
  std::string out;
  std::string base;
  std::string dtype;
  std::optional<double> gigabytes;
  ConsolidateOptions options;
};

void run_consolidate(const ConsolidateFlags& flags) {
  ConsolidateOptions options = flags.options;
  options.source_dtype = boost::iequals(flags.dtype, "source");
  if (!options.source_dtype && !flags.dtype.empty())
    options.dtype = dtype_named(flags.dtype, "--dtype");
  options.base = flags.base;
  if (flags.gigabytes) options.max_file_bytes = static_cast<int64_t>(*flags.gigabytes * 1e9);
  ProgressDisplay display("Consolidating");
  defer_stop_signals();
  options.progress = [&](int64_t done, int64_t total) {
    throw_if_asked_to_stop();
    display(done, total);
  };
  consolidate(flags.checkpoint, flags.out, options);
  std::cout << "Wrote " << flags.out << '\n';
}

struct InspectFlags {
  std::string checkpoint;
  std::string tag;
  bool as_json = false;
  bool unverified = false;
};

void run_inspect(const InspectFlags& flags) {
  InspectOptions options{.tag = flags.tag, .verify = !flags.unverified};
  ProgressDisplay display("Verifying", !flags.as_json);
  options.progress = [&](int64_t done, int64_t total) { display(done, total); };
  const std::string report = inspect_checkpoint(flags.checkpoint, options);
  if (flags.as_json) {
    std::cout << report;
  } else {
    print_summary(parse_json(report, flags.checkpoint).as_object());
  }
}

}  // namespace

void add_consolidate(CLI::App& app) {
  auto* command = app.add_subcommand(
      "consolidate",
      "Merge a checkpoint into a .safetensors file, a .pt file or a Hugging Face folder");
  command->footer("Example: zeroshard consolidate run model.safetensors");
  const auto flags = std::make_shared<ConsolidateFlags>();
  command->add_option("CHECKPOINT", flags->checkpoint)->required();
  command->add_option("OUT", flags->out)->required();
  command->add_option("--tag", flags->options.tag,
                      "Which checkpoint in the folder (default: the latest)");
  command->add_option("--dtype", flags->dtype,
                      "fp32, bf16, fp16, or source for that of the model's config (default: as "
                      "save_pretrained for a folder from Python, and else fp32)");
  command->add_flag("--merge", flags->options.merge,
                    "Add LoRA adapters to their weights, and write the whole model");
  command->add_option("--base", flags->base,
                      "The model from which training started, if it has moved");
  command
      ->add_option("--max-file-gb", flags->gigabytes,
                   "The size of each file of a Hugging Face folder (default: as save_pretrained "
                   "for a folder from Python, and else 5)")
      ->transform(number<double>("above 0 and below a million",
                                 [](double size) { return size > 0 && size < 1e6; }));
  command->add_flag("--nested", flags->options.nested,
                    "In a .pt file, put the weights under \"state_dict\", as Lightning does");
  command->callback([flags] { run_consolidate(*flags); });
}

void add_inspect(CLI::App& app) {
  auto* command = app.add_subcommand("inspect", "Describe a checkpoint and verify its checksums");
  command->footer("Example: zeroshard inspect run --json");
  const auto flags = std::make_shared<InspectFlags>();
  command->add_option("CHECKPOINT", flags->checkpoint)->required();
  command->add_option("--tag", flags->tag, "Which checkpoint in the folder (default: the latest)");
  command->add_flag("--json", flags->as_json, "Print JSON");
  command->add_flag("--no-verify", flags->unverified, "Read only the manifest");
  command->callback([flags] { run_inspect(*flags); });
}

}  // namespace zeroshard::cli
