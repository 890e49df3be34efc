#pragma once

#include <locale>
#include <sstream>
#include <string>

#include <zeroshard/error.h>

namespace zeroshard {

/// Returns a stream that ignores the program's global locale. That locale may group digits or use a
/// decimal comma, which would corrupt the text that the library writes to files.
inline std::ostringstream stream_without_locale() {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  return out;
}

/// Formats the parts with `operator<<` and concatenates them.
template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out = stream_without_locale();
  (out << ... << parts);
  return std::move(out).str();
}

/// Throws an `Error` whose message is the concatenated parts.
template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(text(parts...));
}

/// Lists the first `shown` items and counts the rest, as in "a, b, c and 5 more". This keeps a
/// message readable when thousands of items are wrong.
template <typename Items>
std::string listing(const Items& items, size_t shown = 8) {
  std::ostringstream out = stream_without_locale();
  size_t count = 0;
  for (const auto& item : items) {
    if (count < shown) out << (count > 0 ? ", " : "") << item;
    ++count;
  }
  if (count > shown) out << " and " << count - shown << " more";
  return std::move(out).str();
}

}  // namespace zeroshard
