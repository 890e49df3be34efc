#include "formats/long_integers.h"

#include <charconv>

#include "base/fail.h"

namespace zeroshard {
namespace {

constexpr std::string_view kIntegerKey = "zeroshard.integer";

bool is_integer_text(std::string_view word) {
  if (word.starts_with('-')) word.remove_prefix(1);
  return !word.empty() && word.find_first_not_of("0123456789") == std::string_view::npos;
}

template <typename Integer>
bool fits_in(std::string_view digits) {
  Integer value{};
  return std::from_chars(digits.begin(), digits.end(), value).ec == std::errc();
}

}  // namespace

std::string wrap_long_integers(std::string_view source) {
  std::string out;
  while (!source.empty()) {
    size_t end = std::max<size_t>(1, source.find_first_not_of("+-.0123456789eE"));
    if (source.starts_with('"')) {
      while (source[end] != '"') end += source[end] == '\\' ? 2 : 1;
      ++end;
    }
    const std::string_view word = source.substr(0, end);
    const bool is_long =
        is_integer_text(word) && !fits_in<int64_t>(word) && !fits_in<uint64_t>(word);
    out += is_long ? text("{\"", kIntegerKey, "\":\"", word, "\"}") : std::string(word);
    source.remove_prefix(word.size());
  }
  return out;
}

std::string unwrap_long_integers(std::string source) {
  // Inside a string, these quotes would be escaped.
  const std::string opening = text("{\"", kIntegerKey, "\":\"");
  for (size_t at = 0; (at = source.find(opening, at)) != std::string::npos; ++at) {
    const size_t first = at + opening.size();
    const size_t end = source.find("\"}", first);
    const std::string digits = source.substr(first, end - first);
    if (is_integer_text(digits)) source.replace(at, end + 2 - at, digits);
  }
  return source;
}

std::optional<std::string> long_integer_in(const json::value& value) {
  if (!value.is_object() || value.get_object().size() != 1) return std::nullopt;
  const json::value* digits = value.get_object().if_contains(kIntegerKey);
  if (digits == nullptr || !digits->is_string() || !is_integer_text(digits->get_string()))
    return std::nullopt;
  return std::string(digits->get_string());
}

}  // namespace zeroshard
