#include "config/reader.h"

#include <charconv>
#include <cmath>

#include <boost/algorithm/string.hpp>
#include <torch/csrc/jit/frontend/edit_distance.h>

#include "base/fail.h"
#include "config/keys.h"

namespace zeroshard {
namespace {

constexpr const char* kChangesResults =
    "is a DeepSpeed feature that changes results, and zeroshard does not have it. Remove the key.";

bool is_word(const json::value& value, std::string_view word) {
  return value.is_string() && boost::iequals(value.get_string(), word);
}

std::string shown(const json::value& value) {
  return value.is_double() ? text(value.get_double()) : json::serialize(value).substr(0, 80);
}

std::string last_part(const std::string& key) { return key.substr(key.rfind('.') + 1); }

bool is_harmless(const json::value& value, const json::value& harmless) {
  if (value.is_null() || is_word(value, "auto")) return true;
  if (const json::object* section = value.if_object()) {
    const auto enabled = std::ranges::find_if(
        *section, [](const auto& entry) { return boost::iequals(entry.key(), "enabled"); });
    if (enabled != section->end()) return is_harmless(enabled->value(), false);
    return section->empty() || harmless.is_bool();
  }
  if (value.is_number() && harmless.is_number()) {
    return value.to_number<double>() == harmless.to_number<double>();
  }
  if (const json::array* choices = harmless.if_array())
    return std::ranges::any_of(*choices, [&](const json::value& choice) {
      return value == choice || (choice.is_number() && is_harmless(value, choice));
    });
  return value == harmless ||
         is_word(value, harmless.is_string() ? std::string(harmless.get_string())
                                             : json::serialize(harmless));
}

}  // namespace

ConfigReader::ConfigReader(const json::object& root, Settings& settings) : settings_(settings) {
  flatten(root, "");
}

void ConfigReader::refuse(const std::string& key, const std::string& why) const {
  fail(settings_.origin, ": \"", key, "\" ", why);
}

bool ConfigReader::absorb_foreign(const std::string& key, const json::value& value) {
  const auto keys = foreign_keys();
  const auto foreign = std::ranges::find(keys, key, &ForeignKey::path);
  if (foreign == keys.end()) return false;
  if (foreign->harmless.empty()) {
    settings_.ignored.push_back(key);
  } else if (!is_harmless(value, json::parse(foreign->harmless))) {
    const auto is_inside = [&](const ForeignKey& other) {
      return other.path.starts_with(key + ".");
    };
    if (value.is_object() && std::ranges::any_of(keys, is_inside)) return false;
    refuse(key, kChangesResults);
  }
  return true;
}

void ConfigReader::flatten(const json::object& object, const std::string& prefix) {
  for (const auto& [name, value] : object) {
    // Skip keys such as "_comment" and "$schema", which people write because JSON has no comments.
    if (name.starts_with('_') || name.starts_with('$') || name.starts_with("//")) continue;
    const std::string key(canonical_key(prefix + boost::to_lower_copy(std::string(name))));
    if (absorb_foreign(key, value)) continue;
    if (value.is_object() && !value.get_object().empty()) {
      flatten(value.get_object(), key + ".");
    } else if (!unread_.emplace(key, value).second) {
      refuse(key, "is given twice, in different spellings. Remove one.");
    }
  }
}

std::optional<json::value> ConfigReader::take(const std::string& key) {
  known_.insert(key);
  auto node = unread_.extract(key);
  if (node.empty() || node.mapped().is_null()) return std::nullopt;
  if (is_word(node.mapped(), "auto")) {
    settings_.automatic.insert(key);
    return std::nullopt;
  }
  settings_.lines.push_back(text(key, " = ", json::serialize(node.mapped())));
  return std::move(node.mapped());
}

bool ConfigReader::has_section(const std::string& section) const {
  const auto first = unread_.lower_bound(section + ".");
  return first != unread_.end() && first->first.starts_with(section + ".");
}

std::optional<std::string> ConfigReader::string(const std::string& key) {
  const auto value = take(key);
  if (!value) return std::nullopt;
  if (!value->is_string()) refuse(key, "must be text. Put it in quotes.");
  return std::string(value->get_string());
}

std::optional<bool> ConfigReader::flag(const std::string& key) {
  const auto value = take(key);
  if (!value) return std::nullopt;
  if (*value == true || *value == 1 || is_word(*value, "true")) return true;
  if (*value == false || *value == 0 || is_word(*value, "false")) return false;
  refuse(key, text("is ", shown(*value), ". Set it to true or false."));
}

double ConfigReader::to_number(const std::string& key, const json::value& value, double least,
                               double most) const {
  double number = value.is_number() ? value.to_number<double>() : NAN;
  if (const json::string* digits = value.if_string()) {
    if (std::from_chars(digits->begin(), digits->end(), number).ptr != digits->end()) number = NAN;
  }
  if (number >= least && number <= most) return number;
  refuse(key,
         text("is ", shown(value), ". Set it to a number ",
              most > 1e18 ? text("of at least ", least) : text("from ", least, " to ", most), "."));
}

std::optional<double> ConfigReader::number(const std::string& key, double least, double most) {
  const auto value = take(key);
  return value ? std::optional(to_number(key, *value, least, most)) : std::nullopt;
}

std::optional<int64_t> ConfigReader::integer(const std::string& key, int64_t least, int64_t most) {
  const bool unbounded = most >= int64_t{1} << 62;
  const auto value =
      number(key, static_cast<double>(least), unbounded ? INFINITY : static_cast<double>(most));
  if (!value) return std::nullopt;
  if (*value != std::floor(*value)) refuse(key, text("is ", *value, ". Set it to a whole number."));
  return static_cast<int64_t>(std::min(*value, static_cast<double>(most)));
}

std::vector<double> ConfigReader::numbers(const std::string& key, double least, double most) {
  const auto value = take(key);
  if (!value) return {};
  std::vector<double> all;
  for (const json::value& item : value->is_array() ? value->get_array() : json::array(1, *value)) {
    all.push_back(to_number(key, item, least, most));
  }
  return all;
}

std::optional<std::string_view> ConfigReader::choice(
    const std::string& key, std::initializer_list<std::string_view> allowed) {
  const auto value = take(key);
  if (!value) return std::nullopt;
  for (const std::string_view word : allowed) {
    if (is_word(*value, word)) return word;
  }
  refuse(key, text("is ", shown(*value),
                   ", which zeroshard does not have. Use one of: ", listing(allowed), "."));
}

std::string ConfigReader::suggestion(const std::string& key) const {
  std::set<std::string> candidates = known_;
  for (const ForeignKey& foreign : foreign_keys()) candidates.emplace(foreign.path);
  const auto distance = [](const std::string& a, const std::string& b) {
    return torch::jit::ComputeEditDistance(a.c_str(), b.c_str(), 8);
  };
  std::string best;
  size_t least = std::min<size_t>(5, 2 + last_part(key).size() / 3);
  for (const std::string& candidate : candidates) {
    // Take the best match among three kinds of mistake: a misspelt key, a key in the wrong section,
    // and a key inside a misspelt section.
    const size_t gap =
        std::min({distance(key, candidate), 1 + distance(last_part(key), last_part(candidate)),
                  1 + distance(key.substr(0, key.find('.')), candidate)});
    if (gap < least) std::tie(best, least) = std::tie(candidate, gap);
  }
  return best.empty() ? "Remove it; the configuration page lists the keys."
                      : text("Did you mean \"", best, "\"?");
}

void ConfigReader::finish() {
  for (const auto& [key, value] : unread_) {
    const std::string section = key.substr(0, key.find('.'));
    if (std::ranges::count(foreign_keys(), section, &ForeignKey::path) > 0)
      refuse(key, kChangesResults);
    const auto inside = known_.lower_bound(key + ".");
    if (inside == known_.end() || !inside->starts_with(key + ".")) {
      refuse(key, "is not a known key. " + suggestion(key));
    }
    if (!value.is_object() && !value.is_null()) {
      refuse(key, text("is ", shown(value), ", but it is a section. Write its keys in braces."));
    }
  }
}

}  // namespace zeroshard
