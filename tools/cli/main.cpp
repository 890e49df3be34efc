#include <array>
#include <iostream>

#include <boost/format.hpp>
#include <c10/util/Exception.h>

#include "base/fail.h"
#include "command.h"

namespace zeroshard::cli {
namespace {

constexpr int kUsageExit = 2;

struct Command {
  std::string_view name;
  void (*run)(Arguments&);
  const char* summary;
  const char* usage;
  const char* example;
};

constexpr auto kCommands = std::to_array<Command>({
    {"launch", run_launch, "Start several ranks of any program on this host",
     "-n N PROGRAM [ARGS...]", "-n 4 ./my_trainer ds_config.json"},
    {"init", run_init, "Build or load a model as shards, and save a checkpoint",
     "--model M --out DIR", "-n 2 --model llama-1b --out start"},
    {"train", run_train, "Train a language model on text or tokens",
     "--model M --data FILE --steps K --out DIR",
     "-n 2 --model gpt2-tiny --data book.txt --steps 500 --out run"},
    {"generate", run_generate, "Sample from a language model", "--model M",
     "--model run --prompt \"Once upon\""},
    {"plan", run_plan, "Predict each rank's memory, and allocate nothing", "--model M -n N",
     "--model llama-405b -n 512"},
    {"consolidate", run_consolidate,
     "Merge a checkpoint into a .safetensors file, a .pt file or a Hugging Face folder",
     "CHECKPOINT OUT", "run model.safetensors"},
    {"inspect", run_inspect, "Describe a checkpoint and verify its checksums", "CHECKPOINT",
     "run --json"},
});

void print_overview(std::ostream& out) {
  out << "ZeRO for LibTorch.\n\nUsage: zeroshard COMMAND [OPTIONS]\n\n";
  for (const Command& command : kCommands)
    out << boost::format("  %-13s%s\n") % command.name % command.summary;
  out << "\nEach command has --help. Exit codes: 0 done, 1 failed, 2 wrong arguments, 128+N signal "
         "N.\n";
}

int run(const std::vector<std::string>& words) {
  const std::string first = words.empty() ? "" : words.front();
  if (first == "--version") {
    std::cout << "zeroshard " ZEROSHARD_VERSION "\n";
    return 0;
  }
  const auto* command = std::ranges::find(kCommands, first, &Command::name);
  if (command == kCommands.end()) {
    const bool asked = first == "--help" || first == "-h";
    if (!asked && !first.empty())
      std::cerr << "zeroshard: there is no command '" << first << "'.\n\n";
    print_overview(asked ? std::cout : std::cerr);
    return asked ? 0 : kUsageExit;
  }
  Arguments arguments(first, {words.begin() + 1, words.end()},
                      text(command->summary, ".\n\nUsage:   zeroshard ", first, " ", command->usage,
                           "\nExample: zeroshard ", first, " ", command->example, "\n"));
  try {
    command->run(arguments);
    return 0;
  } catch (const Exit& exit) {
    return exit.code;
  } catch (const UsageError& error) {
    std::cerr << text("zeroshard: ", error.what(), ". See `zeroshard ", first, " --help`.\n");
    return kUsageExit;
  }
}

}  // namespace
}  // namespace zeroshard::cli

int main(int argc, char** argv) try {
  return zeroshard::cli::run({argv + 1, argv + argc});
} catch (const c10::Error& error) {
  std::cerr << "zeroshard: " << error.what_without_backtrace() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << "zeroshard: " << error.what() << '\n';
  return 1;
}
