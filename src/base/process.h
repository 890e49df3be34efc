#pragma once

#include <cstdlib>
#include <optional>
#include <random>
#include <string>

namespace zeroshard {

/// An environment variable, unless it is unset or empty.
inline std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

/// Digits that no other process will choose. They do not depend on any seed.
inline std::string unique_name() {
  std::random_device source;
  return std::to_string(std::uniform_int_distribution<uint64_t>()(source));
}

}  // namespace zeroshard
