#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>

#include <boost/lexical_cast.hpp>

#include "base/fail.h"

namespace zeroshard::cli {

// Each function adds one subcommand, whose callback does the work. A callback throws
// CLI::ValidationError for a mistake on the command line, and CLI::RuntimeError to end the program
// with an exit code and no message.
void add_launch(CLI::App& app);
void add_init(CLI::App& app);
void add_train(CLI::App& app);
void add_generate(CLI::App& app);
void add_plan(CLI::App& app);
void add_consolidate(CLI::App& app);
void add_inspect(CLI::App& app);

/// A transform that accepts a decimal number for which `holds` is true. Every numeric option needs
/// this transform, because CLI11 alone reads "010" as 8, "0x10" as 16 and "" as 0.
template <typename T>
CLI::Validator number(const std::string& range = "", const std::function<bool(T)>& holds = {}) {
  const auto normalize = [=](std::string& word) -> std::string {
    T value{};
    if (!boost::conversion::try_lexical_convert(word, value) || (holds && !holds(value))) {
      return text("give a ", std::is_integral_v<T> ? "whole " : "", "number",
                  range.empty() ? "" : " ", range, ", not '", word, "'");
    }
    word = boost::lexical_cast<std::string>(value);
    return "";
  };
  return {normalize, ""};
}

template <typename T>
CLI::Validator at_least(T least) {
  return number<T>(text("of at least ", least), [least](T value) { return value >= least; });
}

/// Add such an option with `add_option<OptionalText, std::string>`. Without the second type, CLI11
/// treats an empty value as if the flag were absent.
using OptionalText = std::optional<std::string>;

/// Adds a flag that takes one value, and that may be given several times.
inline CLI::Option* add_repeatable(CLI::App& command, const char* name,
                                   std::vector<std::string>& values, const std::string& help) {
  const auto keep = [&values](const CLI::results_t& given) {
    values = given;
    return true;
  };
  return command.add_option(name, CLI::callback_t(keep), help + ". May be repeated")
      ->type_name("TEXT")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

/// Runs this process's command line again on each of `ranks` ranks, and exits with their result.
/// Returns at once if the job already has that many ranks. `is_rank` is the value of `--is-rank`.
void relaunch_on(int ranks, bool is_rank);

}  // namespace zeroshard::cli
