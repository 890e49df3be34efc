#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include <boost/program_options.hpp>

namespace zeroshard::cli {

namespace po = boost::program_options;

/// A mistake on the command line, which has its own exit code.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Ends the program with this code and no message.
struct Exit {
  int code;
};

/// One command's arguments.
class Arguments {
 public:
  Arguments(std::string command, std::vector<std::string> words, std::string help);

  template <typename T>
  void option(const char* name, T& value, const char* help) {
    options_.add_options()(name, po::value(&value)->default_value(value, shown(value)), help);
  }
  template <typename T>
  void option(const char* name, std::optional<T>& value, const char* help) {
    options_.add_options()(
        name, po::value<T>()->notifier([&value](const T& given) { value = given; }), help);
  }
  template <typename T>
  void required(const char* name, T& value, const char* help) {
    options_.add_options()(name, po::value(&value)->required(), help);
  }
  void flag(const char* name, bool& value, const char* help);
  void positional(const char* name, std::string& value);

  /// Fills the values, or prints the help and exits.
  void parse();
  /// Throws unless `holds`.
  static void expect(bool holds, const std::string& rule);
  /// With more than one rank asked for, runs this same command on each and exits with their result.
  void spread_over(std::optional<int> ranks) const;

  std::vector<std::string> words;

 private:
  template <typename T>
  static std::string shown(const T& value) {
    return (std::ostringstream() << value).str();
  }

  std::string command_;
  std::string help_;
  bool is_rank_ = false;
  po::options_description options_{"Options", 100};
  po::options_description hidden_;
  po::positional_options_description positions_;
};

void run_launch(Arguments& arguments);
void run_init(Arguments& arguments);
void run_train(Arguments& arguments);
void run_generate(Arguments& arguments);
void run_plan(Arguments& arguments);
void run_consolidate(Arguments& arguments);
void run_inspect(Arguments& arguments);

}  // namespace zeroshard::cli
