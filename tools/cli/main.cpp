#include <iostream>

#include <c10/util/Exception.h>

#include "command.h"

namespace zeroshard::cli {
namespace {

constexpr int kUsageExit = 2;

int run(std::vector<std::string> words) {
  CLI::App app("ZeRO for LibTorch.", "zeroshard");
  app.require_subcommand(1);
  app.option_defaults()->disable_flag_override();
  app.get_formatter()->enable_footer_formatting(false);
  for (const auto add :
       {add_launch, add_init, add_train, add_generate, add_plan, add_consolidate, add_inspect})
    add(app);
  app.set_version_flag("--version", "zeroshard " ZEROSHARD_VERSION);
  app.footer(
      "Each command has --help. Exit codes: 0 done, 1 failed, 2 wrong arguments, 128+N signal N.");

  const std::string first = words.empty() ? "" : words.front();
  CLI::App* command = app.get_subcommand_no_throw(first);
  if (command == nullptr && app.get_option_no_throw(first) == nullptr) {
    if (!first.empty()) std::cerr << "zeroshard: there is no command '" << first << "'.\n\n";
    std::cerr << app.help();
    return kUsageExit;
  }
  try {
    if (command != nullptr && !command->get_prefix_command()) {
      // After the command's name, `--version` is not a flag, and only a list may be repeated.
      app.set_version_flag();
      for (CLI::Option* option : command->get_options()) {
        if (option->get_multi_option_policy() != CLI::MultiOptionPolicy::TakeAll)
          option->multi_option_policy(CLI::MultiOptionPolicy::Throw);
      }
    }
    app.parse(std::vector(words.rbegin(), words.rend()));
    return 0;
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::RuntimeError& exit) {
    return exit.get_exit_code();
  } catch (const CLI::ParseError& error) {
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
