#include "command.h"

#include <filesystem>
#include <iostream>

#include "base/fail.h"
#include "comm/environment.h"
#include "launcher.h"

namespace zeroshard::cli {
namespace {

constexpr int kMostLocalRanks = 256;

void check_ranks(int ranks) {
  Arguments::expect(ranks >= 1 && ranks <= kMostLocalRanks,
                    text("-n must be from 1 to ", kMostLocalRanks));
}

}  // namespace

Arguments::Arguments(std::string command, std::vector<std::string> words, std::string help)
    : words(std::move(words)), command_(std::move(command)), help_(std::move(help)) {
  options_.add_options()("help,h", "Print this help");
  // Set on the ranks that `-n` starts, so that none of them can ever start more.
  hidden_.add_options()("is-rank", po::bool_switch(&is_rank_));
}

void Arguments::flag(const char* name, bool& value, const char* help) {
  options_.add_options()(name, po::bool_switch(&value), help);
}

void Arguments::positional(const char* name, std::string& value) {
  hidden_.add_options()(name, po::value(&value)->required());
  positions_.add(name, 1);
}

void Arguments::parse() {
  try {
    po::variables_map values;
    const int style =
        po::command_line_style::default_style & ~po::command_line_style::allow_guessing;
    po::store(po::command_line_parser(words)
                  .options(po::options_description().add(options_).add(hidden_))
                  .positional(positions_)
                  .style(style)
                  .run(),
              values);
    if (values.contains("help")) {
      std::cout << help_ << '\n' << options_;
      throw Exit{0};
    }
    for (const auto& argument : hidden_.options()) {
      expect(values.contains(argument->long_name()), argument->long_name() + " is missing");
    }
    po::notify(values);
  } catch (const po::error& error) {
    throw UsageError(error.what());
  }
}

void Arguments::expect(bool holds, const std::string& rule) {
  if (!holds) throw UsageError(rule);
}

void Arguments::spread_over(std::optional<int> ranks) const {
  if (!ranks) return;
  check_ranks(*ranks);
  const int present = Environment::read().size;
  if (present == *ranks) return;
  if (is_rank_) fail("this rank did not get its launcher's environment variables.");
  expect(present == 1,
         text("-n is ", *ranks, ", but a launcher has started ", present, " ranks. Drop -n"));
  std::vector<std::string> command{std::filesystem::read_symlink("/proc/self/exe"), command_,
                                   "--is-rank"};
  command.insert(command.end(), words.begin(), words.end());
  throw Exit{launch({.ranks = *ranks, .command = command, .rank0_owns_terminal = true})};
}

void run_launch(Arguments& arguments) {
  // Everything from the program's name on is the program's own.
  auto program = arguments.words.begin();
  while (program != arguments.words.end() && program->starts_with('-') && *program != "--") {
    const bool takes_value =
        (*program == "-n" || *program == "--ranks") && program + 1 != arguments.words.end();
    program += takes_value ? 2 : 1;
  }
  Launch job{.command = {program, arguments.words.end()}};
  arguments.words.erase(program, arguments.words.end());
  if (!job.command.empty() && job.command.front() == "--") job.command.erase(job.command.begin());
  arguments.required("ranks,n", job.ranks, "The number of ranks");
  arguments.parse();
  check_ranks(job.ranks);
  Arguments::expect(!job.command.empty(), "PROGRAM is missing");
  throw Exit{launch(job)};
}

}  // namespace zeroshard::cli
