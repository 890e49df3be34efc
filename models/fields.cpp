#include "fields.h"

#include <cmath>

#include <boost/algorithm/string/case_conv.hpp>

#include "base/fail.h"

namespace zeroshard::models {

Fields::Fields(const ModelConfig& config)
    : root(parse_json(config.json(), config.origin()).as_object()), origin_(config.origin()) {}

const json::value* Fields::find(std::string_view key) const {
  const json::value* value = root.if_contains(key);
  return value == nullptr || value->is_null() ? nullptr : value;
}

void Fields::refuse(std::string_view key, const std::string& remedy) const {
  const json::value* value = find(key);
  const std::string shown = value == nullptr     ? "missing"
                            : value->is_double() ? text(value->get_double())
                                                 : json::serialize(*value).substr(0, 80);
  fail(origin_, ": \"", key, "\" is ", shown, ". ", remedy);
}

double Fields::number(std::string_view key, double fallback, double most) const {
  const json::value* value = find(key);
  if (value == nullptr) return fallback;
  const double number = value->is_number() ? value->to_number<double>() : NAN;
  if (!(number >= 0 && number <= most))
    refuse(key, text("Set it to a number from 0 to ", most, "."));
  return number;
}

int64_t Fields::size(std::string_view key, int64_t fallback, int64_t most) const {
  const json::value* value = find(key);
  if (value == nullptr) return fallback;
  boost::system::error_code error;
  const auto size = value->to_number<int64_t>(error);
  if (error || size < 1 || size > most)
    refuse(key, text("Set it to a whole number from 1 to ", most, "."));
  return size;
}

bool Fields::flag(std::string_view key, bool fallback) const {
  const json::value* value = find(key);
  if (value != nullptr && !value->is_bool()) refuse(key, "Set it to true or false.");
  return value != nullptr ? value->get_bool() : fallback;
}

std::string Fields::word(std::string_view key, std::string_view fallback) const {
  const json::value* value = find(key);
  if (value != nullptr && !value->is_string()) refuse(key, "Set it to a name in quotes.");
  return boost::to_lower_copy(
      std::string(value != nullptr ? std::string_view(value->get_string()) : fallback));
}

ModelConfig Fields::section(std::string_view key) const {
  const json::value* value = find(key);
  if (value == nullptr || !value->is_object()) refuse(key, "Set it to an object, in braces.");
  return ModelConfig::from_json(json::serialize(*value), text(origin_, ", in \"", key, "\""));
}

int64_t Fields::divide(int64_t total, std::string_view total_key, int64_t parts,
                       std::string_view parts_key) const {
  if (total % parts != 0) {
    fail(origin_, ": \"", parts_key, "\" (", parts, ") must divide \"", total_key, "\" (", total,
         "). Change one.");
  }
  return total / parts;
}

}  // namespace zeroshard::models
