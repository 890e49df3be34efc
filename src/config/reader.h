#pragma once

#include <map>

#include "base/json.h"
#include "config/settings.h"

namespace zeroshard {

/// Typed access to a config by dotted path, in any letter case. A key that is absent, null or
/// "auto" reads as empty. Every key must be read, or be foreign, by the time of `finish`.
class ConfigReader {
 public:
  ConfigReader(const json::object& root, Settings& settings);

  std::optional<bool> flag(const std::string& key);
  std::optional<double> number(const std::string& key, double least, double most = 1e300);
  std::optional<int64_t> integer(const std::string& key, int64_t least,
                                 int64_t most = int64_t{1} << 62);
  std::optional<std::string> string(const std::string& key);
  /// A list, or one number.
  std::vector<double> numbers(const std::string& key, double least, double most = 1e300);
  /// The one of `allowed` that the value names.
  std::optional<std::string_view> choice(const std::string& key,
                                         std::initializer_list<std::string_view> allowed);
  /// Whether the config has any key in this section.
  bool has_section(const std::string& section) const;

  [[noreturn]] void refuse(const std::string& key, const std::string& why) const;
  void finish();

 private:
  void flatten(const json::object& object, const std::string& prefix);
  bool absorb_foreign(const std::string& key, const json::value& value);
  std::optional<json::value> take(const std::string& key);
  double to_number(const std::string& key, const json::value& value, double least,
                   double most) const;
  std::string suggestion(const std::string& key) const;

  Settings& settings_;
  std::map<std::string, json::value> unread_;
  std::set<std::string> known_;
};

}  // namespace zeroshard
