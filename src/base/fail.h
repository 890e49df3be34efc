#pragma once

#include <sstream>
#include <string>

#include <zeroshard/error.h>

namespace zeroshard {

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return std::move(out).str();
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(text(parts...));
}

/// "a, b, c and 5 more": keeps a message readable when thousands of items are wrong.
template <typename Items>
std::string listing(const Items& items, size_t shown = 8) {
  std::ostringstream out;
  size_t count = 0;
  for (const auto& item : items) {
    if (count < shown) out << (count > 0 ? ", " : "") << item;
    ++count;
  }
  if (count > shown) out << " and " << count - shown << " more";
  return std::move(out).str();
}

}  // namespace zeroshard
