#pragma once

#include <span>
#include <string_view>

namespace zeroshard {

/// A DeepSpeed key that has no effect here.
struct ForeignKey {
  std::string_view path;
  /// Empty if the key only tunes or logs. Otherwise it would change results, and this is its one
  /// harmless value, as JSON. For a section, the value is that of its `enabled`.
  std::string_view harmless;
};

std::span<const ForeignKey> foreign_keys();

/// The current spelling of a key's path.
std::string_view canonical_key(std::string_view path);

}  // namespace zeroshard
