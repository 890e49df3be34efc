#pragma once

#include <map>

#include "base/json.h"
#include "config/settings.h"

namespace zeroshard {

/// Reads and validates a config's values by dotted path, such as "fp16.enabled". The config may
/// spell its keys in any letter case. A getter returns an empty result for a key that is absent,
/// null or "auto". The reader records in `settings` which keys were used, ignored or set to "auto".
class ConfigReader {
 public:
  ConfigReader(const json::object& root, Settings& settings);

  std::optional<bool> flag(const std::string& key);
  std::optional<double> number(const std::string& key, double least, double most = 1e300);
  std::optional<int64_t> integer(const std::string& key, int64_t least,
                                 int64_t most = int64_t{1} << 62);
  std::optional<std::string> string(const std::string& key);
  /// Reads a list of numbers. A single number is read as a list with one element.
  std::vector<double> numbers(const std::string& key, double least, double most = 1e300);
  /// Returns the element of `allowed` that equals the value, ignoring case. Throws if no element
  /// does.
  std::optional<std::string_view> choice(const std::string& key,
                                         std::initializer_list<std::string_view> allowed);
  /// Accepts any value for a key that has no effect in this config.
  void ignore(const std::string& key) {
    if (unread_.erase(key) > 0) settings_.ignored.push_back(key);
  }
  /// Returns true if this section has any key that has not been read yet.
  bool has_section(const std::string& section) const;

  [[noreturn]] void refuse(const std::string& key, const std::string& why) const;
  /// Throws if the config has a key that no getter has read and that is not among `foreign_keys()`.
  /// Call this after reading all the settings.
  void finish();

 private:
  void flatten(const json::object& object, const std::string& prefix);
  /// Returns true if `key` is among `foreign_keys()`. Throws if `value` turns on such a feature and
  /// the feature would change results.
  bool absorb_foreign(const std::string& key, const json::value& value);
  /// Marks `key` as known and read, and returns its value.
  std::optional<json::value> take(const std::string& key);
  double to_number(const std::string& key, const json::value& value, double least,
                   double most) const;
  std::string suggestion(const std::string& key) const;

  Settings& settings_;
  std::map<std::string, json::value> unread_;
  std::set<std::string> known_;
};

}  // namespace zeroshard
