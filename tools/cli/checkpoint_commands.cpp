// The commands `consolidate` and `inspect`.

#include <iostream>

#include <boost/format.hpp>

#include "base/fail.h"
#include "base/json.h"
#include "base/ranges.h"
#include "display.h"
#include "model_flags.h"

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

}  // namespace

void run_consolidate(Arguments& arguments) {
  std::string checkpoint;
  std::string out;
  std::string dtype = "fp32";
  double gigabytes = 5;
  ConsolidateOptions options;
  arguments.positional("CHECKPOINT", checkpoint);
  arguments.positional("OUT", out);
  arguments.option("tag", options.tag, "Which checkpoint in the folder (default: the latest)");
  arguments.option("dtype", dtype, "fp32, bf16 or fp16");
  arguments.option("max-file-gb", gigabytes, "The size of each file of a Hugging Face folder");
  arguments.flag("nested", options.nested,
                 "In a .pt file, put the weights under \"state_dict\", as Lightning does");
  arguments.parse();
  Arguments::expect(gigabytes > 0 && gigabytes < 1e6,
                    "--max-file-gb must be above 0 and below a million");
  options.dtype = dtype_named(dtype, "--dtype");
  options.max_file_bytes = static_cast<int64_t>(gigabytes * 1e9);
  ProgressDisplay display("Consolidating");
  options.progress = [&](int64_t done, int64_t total) { display(done, total); };
  consolidate(checkpoint, out, options);
  std::cout << "Wrote " << out << '\n';
}

void run_inspect(Arguments& arguments) {
  std::string checkpoint;
  bool as_json = false;
  bool unverified = false;
  InspectOptions options;
  arguments.positional("CHECKPOINT", checkpoint);
  arguments.option("tag", options.tag, "Which checkpoint in the folder (default: the latest)");
  arguments.flag("json", as_json, "Print JSON");
  arguments.flag("no-verify", unverified, "Read only the manifest");
  arguments.parse();
  options.verify = !unverified;
  ProgressDisplay display("Verifying", !as_json);
  options.progress = [&](int64_t done, int64_t total) { display(done, total); };
  const std::string report = inspect_checkpoint(checkpoint, options);
  if (as_json) {
    std::cout << report;
  } else {
    print_summary(parse_json(report, checkpoint).as_object());
  }
}

}  // namespace zeroshard::cli
