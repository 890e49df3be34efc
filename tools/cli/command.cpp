// The command `launch`, and the relaunch of the other commands under `-n`.

#include "command.h"

#include <filesystem>
#include <fstream>

#include "comm/environment.h"
#include "launcher.h"

namespace zeroshard::cli {
namespace {

constexpr int kMostLocalRanks = 256;

void check_ranks(int ranks) {
  if (ranks > kMostLocalRanks)
    throw CLI::ValidationError(text("-n must be from 1 to ", kMostLocalRanks));
}

}  // namespace

void relaunch_on(int ranks, bool is_rank) {
  check_ranks(ranks);
  const int present = Environment::read().size;
  if (present == ranks) return;
  if (is_rank) fail("this rank did not get its launcher's environment variables.");
  if (present != 1) {
    throw CLI::ValidationError(
        text("-n is ", ranks, ", but a launcher has started ", present, " ranks. Drop -n"));
  }
  Launch job{.ranks = ranks, .rank0_owns_terminal = true};
  std::ifstream words("/proc/self/cmdline");
  for (std::string word; std::getline(words, word, '\0');) job.command.push_back(word);
  job.command.at(0) = std::filesystem::read_symlink("/proc/self/exe");
  job.command.insert(job.command.begin() + 2, "--is-rank");
  throw CLI::RuntimeError(launch(job));
}

void add_launch(CLI::App& app) {
  auto* command = app.add_subcommand("launch", "Start several ranks of any program on this host");
  command->usage("Usage: zeroshard launch -n N PROGRAM [ARGS...]");
  command->footer("Example: zeroshard launch -n 4 ./my_trainer ds_config.json");
  // Parsing stops at the program's name. `remaining` then has any unknown flags, followed by the
  // program and its arguments.
  command->prefix_command(CLI::PrefixCommandMode::PositionalOnly);
  const auto job = std::make_shared<Launch>();
  command->add_option("-n,--ranks", job->ranks, "The number of ranks")
      ->required()
      ->transform(at_least(1));
  command->callback([command, job] {
    check_ranks(job->ranks);
    auto& words = job->command = command->remaining();
    if (!words.empty() && words.front().starts_with('-')) {
      if (words.front() != "--") throw CLI::ExtrasError(std::vector{words.front()});
      words.erase(words.begin());
    }
    if (words.empty()) throw CLI::RequiredError("PROGRAM");
    throw CLI::RuntimeError(launch(*job));
  });
}

}  // namespace zeroshard::cli
